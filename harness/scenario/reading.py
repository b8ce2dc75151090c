"""From a scenario's file to its document, within limits that no YAML alias gets around."""

import re
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, ScalarEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from harness.core.recording.secrets import without_tokens
from harness.core.text import read_text
from harness.scenario.document import Document, KeyPath, Mistake, ScenarioError
from harness.scenario.spelling import key_meant, section_at, setting_at, types_at, value_meant

MAX_MIB = 1
MAX_VALUES = 20_000
MAX_DEPTH = 40
_TAB_WIDTHS = (2, 4, 8)
_INDENTATION = re.compile(r"^[ \t]+", re.MULTILINE)

_FOR_ANCHORS = "x-"
_INSTEAD_OF_NOTHING = {
    "args": "write `true` for a switch",
    "env": 'write "" for an empty one',
    "matrix": "write a list of values",
}


def read_document(file: Path) -> Document:
    """Reads one file, without what it extends, and gives its keys their usual spelling."""
    reader = _Reader()
    try:
        data = reader.read(compose(read_text(file, "scenario", MAX_MIB)))
    except Refused as refusal:
        line, cause = refusal.args
        raise ScenarioError([Mistake(file, line, without_tokens(cause))]) from None
    return Document(file, data, {path: (file, line) for path, line in reader.lines.items()})


class Refused(Exception):
    """The file cannot be read any further. The arguments are a line and a cause."""


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


def compose(text: str) -> MappingNode:
    """Parses a scenario's text into YAML nodes."""
    try:
        root = _composed(text)
    except MarkedYAMLError as error:
        if (root := _without_tabs(text)) is None:
            raise _syntax_error(error, text) from error
    except YAMLError as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        cause = str(error).splitlines()[0]
        raise Refused(line, f"not valid YAML: {cause}; save the file as UTF-8") from error
    if not isinstance(root, MappingNode):
        raise Refused(1, "expected `key: value` lines; the least is `model: tiny-dense`")
    return root


def _composed(text: str) -> Node | None:
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _BoundedComposer
    try:
        root: Node | None = yaml.compose(text)
    except (AssertionError, ValueError, OverflowError) as error:  # these come without a line
        raise Refused(1, "not valid YAML: a \\U escape or a %YAML version is too high") from error
    return root


class _Size(NamedTuple):
    """How much a YAML node holds, with its aliases written out."""

    values: int
    characters: int


class _BoundedComposer(Composer):
    """A YAML composer that enforces the limits. An alias counts as all that it stands for."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False  # YAML lets the later one count
        self._total, self._levels = _Size(0, 0), 0
        self._sizes: dict[int, _Size] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.parser.peek_event(), self._total
        line = event.start_mark.line + 1
        self._levels += 1
        if self._levels > MAX_DEPTH:
            raise Refused(line, f"values are nested deeper than the limit of {MAX_DEPTH}")
        node = super().compose_node(parent, index)
        self._levels -= 1
        if isinstance(event, AliasEvent):
            if id(node) not in self._sizes:
                raise Refused(line, f"the alias *{event.anchor} is inside what it stands for")
            self._count(self._sizes[id(node)], line)
            return node
        if event.tag == "tag:yaml.org,2002:str" and isinstance(node, ScalarNode):
            node.style = "'"  # it means what quotes do
        elif event.tag is not None:
            raise Refused(line, f"the YAML tag {event.tag} is not supported; quote the value")
        self._count(_Size(1, len(event.value) if isinstance(event, ScalarEvent) else 0), line)
        self._sizes[id(node)] = _Size(self._total[0] - before[0], self._total[1] - before[1])
        return node

    def _count(self, size: _Size, line: int) -> None:
        self._total = _Size(self._total[0] + size[0], self._total[1] + size[1])
        if self._total.values > MAX_VALUES:
            limit = f"{MAX_VALUES:,} keys and values"
        elif self._total.characters > MAX_MIB << 20:
            limit = f"{MAX_MIB} MiB"
        else:
            return
        raise Refused(line, f"with any aliases written out, the file exceeds the limit of {limit}")


def _without_tabs(text: str) -> Node | None:
    """Parses text with tabs, which YAML forbids, if their width makes no difference."""
    spaced = {_spaced(text, *widths) for widths in product(_TAB_WIDTHS, (1, 2))}
    readings = {}
    for one in spaced - {text}:
        with suppress(YAMLError):
            root = _composed(one)
            readings[root and _content(root)] = root
    return readings.popitem()[1] if len(readings) == 1 else None


def _spaced(text: str, in_indentation: int, elsewhere: int) -> str:
    indented = _INDENTATION.sub(lambda found: found[0].expandtabs(in_indentation), text)
    return indented.replace("\t", " " * elsewhere)


def _content(node: Node | tuple[Node, Node]) -> object:
    if isinstance(node, ScalarNode):
        return node.value
    return tuple(map(_content, node if isinstance(node, tuple) else node.value))


def _syntax_error(error: MarkedYAMLError, text: str) -> Refused:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    source = "".join(text.split("\n")[line - 1 : line])
    if "\t" in source:
        fix = "use spaces, not tabs"
    elif "\xa0" in "".join(text.split("\n")[max(0, line - 2) : line]):
        fix = "replace the no-break spaces, on this line or the one above, with plain ones"
    elif "${" in source:
        fix = 'inside { } or [ ], a variable needs quotes, as in "${NAME}"'
    elif source.startswith("```"):
        fix = "remove the Markdown fence"
    elif "single document" in (error.context or ""):
        return Refused(line, "a second YAML document starts here; give it a file of its own")
    else:
        fix = "check the indentation and the brackets, and quote text that holds : # > or *"
    return Refused(line, f"not valid YAML: {error.problem}; {fix}")


class _Reader:
    """Turns YAML nodes into plain data, and notes the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._empty_sections: list[KeyPath] = []

    def read(self, root: MappingNode) -> dict[str, Any]:
        data = self._mapping(root, (), 0)
        for path in self._empty_sections:
            if "extends" in data or setting_at(path) != path:
                fix = "write `null` to drop what it inherits, or remove the line to keep that"
                raise Refused(self.lines[path], f"{_name(path)} is empty; {fix}")
        return data

    def _value(self, node: Node, path: KeyPath, depth: int) -> Any:
        if depth > MAX_DEPTH:
            cause = f"aliases nest values deeper than the limit of {MAX_DEPTH}"
            raise Refused(line_of(node), cause)
        if isinstance(node, MappingNode):
            return self._mapping(node, path, depth)
        if isinstance(node, SequenceNode):
            self.lines |= {(*path, index): line_of(item) for index, item in enumerate(node.value)}
            return [self._value(item, (*path, i), depth + 1) for i, item in enumerate(node.value)]
        assert isinstance(node, ScalarNode)
        if not (node.value or node.style):
            self._check_empty(path)
            return None
        try:
            return value_meant(path, _text(node), is_quoted=bool(node.style))
        except ValueError as error:
            raise Refused(line_of(node), f"{_name(path)}: {error}") from error

    def _check_empty(self, path: KeyPath) -> None:
        """Allows an empty section, whose entries may be commented out, and refuses `dp:`."""
        setting = setting_at(path)
        types = types_at(setting)
        is_entry = len(setting) == 2 and setting[0] in _INSTEAD_OF_NOTHING
        holds_entries = section_at(setting) or {dict, list} & {*types}
        if setting in (("description",), ("matrix", "exclude")) or (setting and holds_entries):
            self._empty_sections.append(path)
        elif types or is_entry:  # and else the key is unknown, which is the likelier mistake
            fix = _INSTEAD_OF_NOTHING[str(setting[0])] if is_entry else "write one, or remove it"
            raise Refused(self.lines[path], f"{_name(path)} has no value; {fix}")

    def _mapping(self, node: Node, path: KeyPath, depth: int) -> dict[str, Any]:
        own: dict[str, tuple[int, Node]] = {}
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            line = line_of(key)
            if not isinstance(key, ScalarNode):
                raise Refused(line, "a key must be plain text; is a template left unfilled?")
            _check_spaces(key, value)
            if str(key.tag).endswith(":merge"):
                inherited |= self._inherited(value, path, depth, line)
            elif (name := key_meant(path, _text(key))) in own:
                raise Refused(line, f"'{name}' is repeated from line {own[name][0]}; keep one")
            elif path or not name.startswith(_FOR_ANCHORS):
                own[name] = (line, value)
        self.lines |= {(*path, name): line for name, (line, _) in own.items()}
        return inherited | {
            name: self._value(value, (*path, name), depth + 1) for name, (_, value) in own.items()
        }

    def _inherited(self, node: Node, path: KeyPath, depth: int, line: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for source in node.value if isinstance(node, SequenceNode) else [node]:
            if not isinstance(source, MappingNode):
                raise Refused(line, "`<<` takes a mapping, or a list of mappings")
            merged = self._value(source, path, depth + 1) | merged
        return merged


def _check_spaces(key: ScalarNode, value: Node) -> None:
    """Refuses an odd space before a key or none after its colon, which YAML would misread."""
    if key.style:
        return
    if key.value[:1].isspace():
        cause = f"this line is indented with {key.value[0]!a}, as from a web page; use plain spaces"
        raise Refused(line_of(key), cause)
    if ":" in key.value and isinstance(value, ScalarNode) and not (value.value or value.style):
        raise Refused(line_of(key), f"'{key.value}' needs a space after its colon")


def _text(node: ScalarNode) -> str:
    """Returns a scalar's text. It joins the two escapes that JSON writes for an emoji."""
    try:
        return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
    except UnicodeError as error:
        raise Refused(line_of(node), "an escape here is half of a character; remove it") from error


def _name(path: KeyPath) -> str:
    return ".".join(part for part in path if isinstance(part, str))
