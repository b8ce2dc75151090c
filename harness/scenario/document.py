"""A YAML file as plain values that remember their lines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.errors import UsageError
from harness.core.recording.format import BaseFields
from harness.core.recording.secrets import Masker
from harness.scenario.values import written_secrets

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True, order=True)
class Mistake:
    """Something wrong in a scenario file, and its line."""

    file: Path
    line: int
    cause: str

    def __str__(self) -> str:
        is_near = self.file.is_relative_to(Path.cwd())
        shown = self.file.relative_to(Path.cwd()) if is_near else self.file
        return f"{shown}:{self.line}: {self.cause}"


class ScenarioError(UsageError):
    """All mistakes that were found in a scenario file."""

    def __init__(self, mistakes: Sequence[Mistake]) -> None:
        super().__init__("\n".join(map(str, sorted(set(mistakes)))))


class Base(NamedTuple):
    """The deployment file that a scenario extends."""

    file: Path
    fields: BaseFields
    # What it leaves open, each with the keys of which the scenario has to set one.
    gaps: list[tuple[str, list[KeyPath]]]


@dataclass
class Document:
    """A scenario file's keys as plain data, with the file and line of each."""

    file: Path
    data: dict[str, Any]
    lines: dict[KeyPath, tuple[Path, int]] = field(default_factory=dict)
    base: Base | None = None

    @cached_property
    def masker(self) -> Masker:
        """Masks the file's secrets, since a mistake's message may quote any value."""
        return Masker(written_secrets(self.data))

    def mistake(self, path: KeyPath, cause: str) -> Mistake:
        """Returns a mistake at the line of a key, or else of the nearest key above it."""
        if path in self.lines:
            return Mistake(*self.lines[path], self.masker.text(cause))
        # `known_failure` takes one mapping in place of a list of them.
        if (unlisted := tuple(part for part in path if part != 0)) != path:
            return self.mistake(unlisted, cause)
        if path:
            return self.mistake(path[:-1], cause)
        return Mistake(self.file, 1, self.masker.text(cause))

    def error(self, path: KeyPath, cause: str) -> ScenarioError:
        return ScenarioError([self.mistake(path, cause)])

    def gaps_of_base(self) -> list[Mistake]:
        """Returns what the deployment file leaves open, and no scenario has set since."""
        if not self.base:
            return []
        own = {path for path, (file, _) in self.lines.items() if file != self.base.file}
        return [
            self.mistake(("extends",), gap) for gap, keys in self.base.gaps if not own & {*keys}
        ]

    def extended_by(self, child: "Document") -> "Document":
        """Returns this document with the keys of one that extends it merged in."""

        def is_replaced(path: KeyPath) -> bool:
            """A list is replaced as a whole, and the lines of its items go with it."""
            return any(path[:n] in child.lines for n, part in enumerate(path) if type(part) is int)

        lines = {path: line for path, line in self.lines.items() if not is_replaced(path)}
        return Document(child.file, merged(self.data, child.data), lines | child.lines, self.base)

    def overlaid(self, target: KeyPath, value: Any, source: KeyPath) -> "Document":
        """A copy in which `value`, which the file has at `source`, is merged in at `target`."""
        for key in reversed(target):
            value = {key: value}
        moved = {
            target + path[len(source) :]: line
            for path, line in self.lines.items()
            if path[: len(source)] == source
        }
        return replace(self, data=merged(self.data, value), lines=self.lines | moved)


def merged(base: Any, overlay: Any) -> Any:
    """Merges mappings key by key. Any other value of `overlay` replaces that of `base`."""
    if not (isinstance(base, Mapping) and isinstance(overlay, Mapping)):
        return overlay
    return {**base, **{key: merged(base.get(key), value) for key, value in overlay.items()}}
