"""What one release's source says, as far as `ast` can tell."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from ci.check_versions.arguments import Flag, flags_in
from ci.check_versions.texts import WITH_TEXT, text_of, texts_in
from harness.core.errors import MachineError

_OF_FLAGS = re.compile(r"vllm/(?:config|engine/arg_utils|entrypoints/)")
_NAMES_A_PROCESS = ("set_process_title", "decorate_logs", "Process")
_RELEVANT = {*WITH_TEXT, ast.AsyncFunctionDef, ast.Assign, ast.Call, ast.If}
_MAY_BE_UNLOGGED, _LEAVES = {ast.Expr, ast.keyword}, {ast.Constant, ast.JoinedStr, ast.Name}


@dataclass
class Release:
    """The flags, variables, log texts and functions in the source of one vLLM release."""

    version: str
    folder: Path
    requires_python: str
    flags: dict[str, Flag] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # with the code of each default
    texts: set[str] = field(default_factory=set)
    functions: set[tuple[str, str]] = field(default_factory=set)  # with the path first
    process_names: set[str] = field(default_factory=set)
    handling_sigterm: set[str] = field(default_factory=set)  # functions
    removed_all2all: set[str] = field(default_factory=set)

    def has_code(self, pattern: str, *paths: str) -> bool:
        """Tells whether a pattern is found in these files of the package, named by globs."""
        files = (file for path in paths for file in self.folder.glob(f"vllm/{path}"))
        return any(re.search(pattern, file.read_text("utf-8")) for file in files)


def read(version: str, folder: Path) -> Release:
    try:
        metadata = HeaderParser().parsestr((folder / "PKG-INFO").read_text())
        release, of_flags = Release(version, folder, metadata.get("Requires-Python", "")), {}
        for file in sorted(folder.glob("vllm/**/*.py")):
            path = str(file.relative_to(folder))
            with warnings.catch_warnings(action="ignore"):  # of escapes in vLLM's strings
                module = ast.parse(file.read_bytes(), path)
            _collect(release, path, module)
            if _OF_FLAGS.match(path):
                of_flags[path] = module
            elif path == "vllm/envs.py":
                release.variables = _variables(module)
    except (OSError, SyntaxError) as error:  # a newer Python may read it
        raise MachineError(f"cannot read the source of vLLM {version}: {error}") from error
    release.flags = flags_in(of_flags)
    return release


def _collect(release: Release, path: str, module: ast.Module) -> None:
    """Adds what one module holds to the release."""
    for node, function in _walk(module):
        if isinstance(node, WITH_TEXT):
            release.texts.update(texts_in(node))
            if not isinstance(node, ast.FunctionDef):
                continue
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                release.functions.add((path, name))
            case ast.Assign([ast.Name("process_name")], value) if text := text_of(value):
                release.process_names.add(text)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _NAMES_A_PROCESS:
                given = [*node.args[:1], *(w.value for w in node.keywords if w.arg == "name")]
                release.process_names.update(filter(None, map(text_of, given)))
            case ast.Call(ast.Attribute(attr="signal"), [ast.Attribute(attr="SIGTERM"), _]):
                release.handling_sigterm.add(function)
            case ast.If(test, [ast.Expr(ast.Call(_, [ast.Constant(str(text)), *_])), *_]):
                if "all2all backend has been removed" in text:
                    release.removed_all2all.update(filter(None, map(text_of, ast.walk(test))))


def _walk(module: ast.Module) -> Iterator[tuple[ast.AST, str]]:
    """Yields the relevant nodes, each with its function. This loop takes most of the time."""
    waiting: list[tuple[Any, str]] = [(module, "")]
    while waiting:
        node, function = waiting.pop()
        kind = type(node)
        if kind in _MAY_BE_UNLOGGED and _is_never_logged(node):
            continue
        if kind in _RELEVANT:
            function = getattr(node, "name", function)
            yield node, function
        if kind not in _LEAVES:
            for value in vars(node).values():
                for child in value if type(value) is list else (value,):
                    if isinstance(child, ast.AST):
                        waiting.append((child, function))


def _is_never_logged(node: ast.AST) -> bool:
    """Tells whether a node is a docstring, a help text or a DEBUG line."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("logger"), "debug" | "debug_once"))):
            return True
        case ast.Expr(ast.Constant()) | ast.keyword("help"):
            return True
    return False


def _variables(envs: ast.Module) -> dict[str, str]:
    """Reads envs.py: the getters name the variables, and the declarations give the defaults."""
    names, defaults = set(), {}
    for node in ast.walk(envs):
        match node:
            case ast.AnnAssign(ast.Name("environment_variables"), _, ast.Dict(keys)):
                names = {str(key.value) for key in keys if isinstance(key, ast.Constant)}
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                defaults[name] = ast.unparse(value)
    return {name: defaults.get(name, "?") for name in names}
