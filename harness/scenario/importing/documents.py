"""Other tools' YAML and JSON as plain data, and paths into it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from harness.core.errors import UsageError
from harness.scenario.importing.arguments import typed_value
from harness.scenario.importing.inputs import MOST_MIB
from harness.scenario.importing.unknowns import with_placeholders_marked

_MOST_VALUES, _MOST_LEVELS = 100_000, 100
_SEPARATOR = re.compile(r"(?m)^(?=---(?:\s|$))")
_STARTS_LIKE_YAML = re.compile(
    r"""(?:\s*+#.*+|\s*+---)*+\s*+(?:- +)?(?:[{\[]|["']?[\w./-]+["']? *:\s)"""
)


class Tagged(dict[str, Any]):
    """A mapping in which compose's `!override` or `!reset` keeps some keys from being merged."""

    replaced: frozenset[str]


class NotYaml(Exception):
    """A text looks like YAML, and is none. The argument says where."""


def documents_in(text: str) -> list[Any]:
    """Returns the documents of a text, or none if it does not even look like YAML."""
    if len(text) > MOST_MIB << 20 or not _STARTS_LIKE_YAML.match(text):
        return []
    documents, line = [], 1
    converter = _Converter()
    for part in _SEPARATOR.split(text):
        try:
            # These take seconds to parse, and start nothing.
            if not re.search(r"(?m)^kind: CustomResourceDefinition$", part):
                yaml = YAML(typ="safe", pure=True)
                yaml.composer.warn_double_anchors = False
                # kubectl and compose take tabs at a line's end, and JSON takes them anywhere.
                is_json = part.lstrip().startswith(("{", "["))
                source = re.sub(r"\t" if is_json else r"(?m)\t[ \t]*+(?=#|$)", " ", part)
                documents += [converter.plain(root, 0) for root in yaml.compose_all(source)]
        except (YAMLError, ValueError, AssertionError, OverflowError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or "it cannot be parsed"
            raise NotYaml(f"line {line + (mark.line if mark else 0)}: {problem}") from None
        line += part.count("\n")
    return [one for one in documents if isinstance(one, dict | list)]


def mapping_in(text: str) -> dict[str, Any] | None:
    try:
        return next((one for one in documents_in(text) if isinstance(one, dict)), None)
    except NotYaml:
        return None


class _Converter:
    """Turns nodes into data. A word such as 1.10 or 007 stays as it was typed."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def plain(self, node: Node, depth: int) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES or self._characters > 16 << 20 or depth > _MOST_LEVELS:
            raise UsageError("with its aliases written out, the YAML is too large or too deep")
        if isinstance(node, SequenceNode):
            return [self.plain(item, depth + 1) for item in node.value]
        if isinstance(node, MappingNode):
            merged: dict[str, Any] = {}
            own, replaced = {}, set()
            for key, item in node.value:
                if isinstance(key, MappingNode):  # {{ size }} without quotes
                    return with_placeholders_marked("{{ of a template }}")
                value = self.plain(item, depth + 1)
                if str(key.tag).endswith(":merge"):
                    for source in listed(value):
                        merged = mapping(source) | merged
                elif item.tag != "!reset":
                    own[str(key.value)] = value
                if item.tag in ("!reset", "!override"):
                    replaced.add(str(key.value))
            if not replaced:
                return merged | own
            tagged = Tagged({k: v for k, v in merged.items() if k not in replaced} | own)
            tagged.replaced = frozenset(replaced)
            return tagged
        self._characters += len(node.value)
        if str(node.tag).endswith(":null"):
            return None
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        typed = text if getattr(node, "style", None) else typed_value(text)
        return typed if as_text(typed) == text or type(typed) is bool else text


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def all_at(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields each value at a dotted path, with its last key. `*` is every entry or item.

    A text on the way is read as YAML, since some objects embed their settings like that.
    """
    pending = [("", value)]
    for key in filter(None, path.split(".")):
        inner = (mapping_in(one) if isinstance(one, str) else one for _, one in pending)
        pending = [
            (name, item)
            for one in inner
            for name, item in _entries(one)
            if key in ("*", name) and item is not None
        ]
    yield from pending


def at(value: Any, path: str) -> Any:
    return next((item for _, item in all_at(value, path)), None)


def _entries(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list):
        return [(str(place), item) for place, item in enumerate(value)]
    return [*mapping(value).items()]


def within(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields a value and all below it, each with its keys."""
    yield path, value
    for key, item in _entries(value):
        yield from within(item, (*path, key))
