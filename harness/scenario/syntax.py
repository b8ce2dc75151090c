"""A scenario's text as YAML nodes, within limits that no alias can get around."""

import re
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, ScalarEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

MAX_MIB = 1
MAX_VALUES = 20_000
MAX_DEPTH = 40
_TAB_WIDTHS = (2, 4, 8)
_INDENTATION = re.compile(r"^[ \t]+", re.MULTILINE)


class Refused(Exception):
    """Its arguments are a line and a cause."""


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


def compose(text: str) -> MappingNode:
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
    values: int
    characters: int


class _BoundedComposer(Composer):
    """Counts an alias as all that it stands for, without writing that out."""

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
    """YAML forbids most tabs. They are read if their width makes no difference."""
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
