"""From a scenario's file to its document, in the usual spelling."""

from pathlib import Path
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from harness.record.secrets import without_tokens
from harness.scenario.document import Document, KeyPath, Mistake, ScenarioError
from harness.scenario.places import section_at, setting_at, types_at
from harness.scenario.spelling import key_meant, value_meant
from harness.scenario.syntax import MAX_DEPTH, MAX_MIB, Refused, compose, line_of
from harness.text_file import read_text

_FOR_ANCHORS = "x-"
_INSTEAD_OF_NOTHING = {
    "args": "write `true` for a switch",
    "env": 'write "" for an empty one',
    "matrix": "write a list of values",
}


def read_document(file: Path) -> Document:
    reader = _Reader()
    try:
        data = reader.read(compose(read_text(file, "scenario", MAX_MIB)))
    except Refused as refusal:
        line, cause = refusal.args
        raise ScenarioError([Mistake(file, line, without_tokens(cause))]) from None
    return Document(file, data, {path: (file, line) for path, line in reader.lines.items()})


class _Reader:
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
        """A section's entries may be commented out. But `dp:` is hardly meant to be 1."""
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
    """YAML takes both mistakes for part of the key, and so moves or empties the entry."""
    if key.style:
        return
    if key.value[:1].isspace():
        cause = f"this line is indented with {key.value[0]!a}, as from a web page; use plain spaces"
        raise Refused(line_of(key), cause)
    if ":" in key.value and isinstance(value, ScalarNode) and not (value.value or value.style):
        raise Refused(line_of(key), f"'{key.value}' needs a space after its colon")


def _text(node: ScalarNode) -> str:
    """JSON writes an emoji as two escapes, which YAML leaves apart."""
    try:
        return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
    except UnicodeError as error:
        raise Refused(line_of(node), "an escape here is half of a character; remove it") from error


def _name(path: KeyPath) -> str:
    return ".".join(part for part in path if isinstance(part, str))
