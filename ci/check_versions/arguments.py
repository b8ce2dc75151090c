"""The flags of `vllm serve`, from the calls and the classes that make its parser."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_PARSERS = re.compile(r"vllm/engine/arg_utils\.py|vllm/entrypoints/(?:.*/cli_args|cli/serve)\.py")
_FLAG_FOR_EACH_FIELD = re.compile(r"\w*FrontendArgs")
_EMPTY = {"list": "[]", "dict": "{}"}
_DEEPEST = 8


@dataclass(frozen=True)
class Computed:
    """A value that only running the code would give."""

    code: str

    def __repr__(self) -> str:
        return f"`{self.code}`"


@dataclass(frozen=True)
class Flag:
    """One flag of `vllm serve`, as the source declares it."""

    default: Any
    choices: frozenset[str]
    short: str | None = None


def flags_in(modules: Mapping[str, ast.Module]) -> dict[str, Flag]:
    """Finds the flags in vLLM's parsed modules, by their long names."""
    names, flags = _Names(modules), {}
    for module in (module for path, module in modules.items() if _PARSERS.fullmatch(path)):
        nodes = list(ast.walk(module))
        # `cache_kwargs = get_kwargs(CacheConfig)` holds the arguments for each of its fields.
        owners = {}
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name("get_kwargs"), [owner])):
                    owners[name] = ast.unparse(owner)
                case ast.ClassDef(name=owner) if _FLAG_FOR_EACH_FIELD.fullmatch(owner):
                    for name in names.fields[owner]:
                        flags[name.replace("_", "-")] = names.flag_for(owner, name)
        for node in nodes:
            match node:
                case ast.Call(func=ast.Attribute(attr="add_argument")):
                    flags |= _added(node, names, owners)
    return flags


def _added(call: ast.Call, names: "_Names", owners: Mapping[str, str]) -> dict[str, Flag]:
    """Reads one `add_argument` call."""
    words = [str(word.value) for word in call.args if isinstance(word, ast.Constant)]
    given: dict[str | None, ast.expr] = {}
    field = Flag(None, frozenset())
    for keyword in call.keywords:
        given[keyword.arg] = keyword.value
        for node in ast.walk(keyword.value) if keyword.arg is None else ():
            match node:
                case ast.Subscript(ast.Name(name), ast.Constant(str(key))) if name in owners:
                    field = names.flag_for(owners[name], key)
                case ast.Dict(keys, values):
                    pairs = zip(keys, values, strict=True)
                    given |= {str(k.value): v for k, v in pairs if isinstance(k, ast.Constant)}
    action = names.value(given.get("action"))
    default = {"store_true": False, "store_false": True}.get(action, field.default)
    flag = Flag(
        names.value(given["default"]) if "default" in given else default,
        names.choices(given["choices"]) if "choices" in given else field.choices,
        next((word[1:] for word in words if re.match(r"-\w", word)), None),
    )
    return {word[2:].replace("_", "-"): flag for word in words if word.startswith("--")}


class _Names:
    """The constants and the classes' fields, by their bare names."""

    def __init__(self, modules: Mapping[str, ast.Module]) -> None:
        self.fields: dict[str, dict[str, ast.AnnAssign]] = {}
        self._constants: dict[str, ast.expr] = {}
        for node in (node for module in modules.values() for node in module.body):
            match node:
                case ast.ClassDef(name=name, body=body):
                    fields = (field for field in body if isinstance(field, ast.AnnAssign))
                    self.fields.setdefault(name, {}).update(
                        {ast.unparse(field.target): field for field in fields}
                    )
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    self._constants[name] = value

    def flag_for(self, owner: str, name: str) -> Flag:
        if not (field := self.fields.get(owner, {}).get(name)):
            return Flag(Computed(f"{owner}.{name}"), frozenset())
        return Flag(self.value(field.value), self.choices(field.annotation))

    def value(self, node: ast.expr | None) -> Any:
        for _ in range(_DEEPEST):
            if node is None:
                return None
            with suppress(ValueError, TypeError):
                return ast.literal_eval(node)
            node = self._followed(node)
        return Computed(ast.unparse(node)) if node else None

    def choices(self, node: ast.expr, depth: int = 0) -> frozenset[str]:
        found: set[str] = set()
        for part in ast.walk(node):
            match part:
                case ast.Subscript(ast.Name("Literal"), ast.Constant(str(word))):
                    found.add(word)
                case ast.Tuple(words) | ast.List(words):
                    found |= {str(word.value) for word in words if isinstance(word, ast.Constant)}
                case ast.Name(name) if name in self._constants and depth < _DEEPEST:
                    found |= self.choices(self._constants[name], depth + 1)
        return frozenset(found)

    def _followed(self, node: ast.expr) -> ast.expr | None:
        """Takes one step from a name, a field or a lambda towards its literal value."""
        match node:
            case ast.Name(name):
                return (
                    ast.parse(_EMPTY[name], mode="eval").body
                    if name in _EMPTY
                    else (self._constants.get(name, node))
                )
            case ast.Attribute(ast.Name(owner), name) | ast.Call(
                ast.Name("get_field"), [ast.Name(owner), ast.Constant(str(name))]
            ) if name in self.fields.get(owner, ()):
                return self.fields[owner][name].value
            case ast.Call(ast.Name("field" | "Field") | ast.Attribute(attr="field"), args, words):
                defaults = [word.value for word in words if (word.arg or "").startswith("default")]
                return next(iter([*args, *defaults]), node)
            case ast.Lambda(body=body):
                return body
        return node
