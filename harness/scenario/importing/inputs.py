"""What an import may read besides its text: the files beside it, and the values of `--set`."""

import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

from dotenv.parser import parse_stream

from harness.core.errors import UsageError
from harness.core.recording.secrets import secrets_in
from harness.core.text import read_text
from harness.scenario.importing.launch import ImportedLaunch
from harness.scenario.importing.unknowns import UNKNOWN, without_marks
from harness.scenario.sections import mounted_from

MOST_MIB = 4
_MOST_STEPS = 200_000


class Inputs:
    """The files and values that a text refers to. This process's variables are never among them."""

    def __init__(
        self, folder: Path, values: Mapping[str, str] | None = None, seen_from: Path | None = None
    ) -> None:
        """`seen_from` is the folder of a scenario that extends the text, which vouches for it.

        Any other text may be anybody's, so it gets no file from outside its `folder`.
        """
        self.folder, self._values, self.seen_from = folder, dict(values or {}), seen_from
        self.read: dict[Path, str] = {}
        self.written: dict[str, str] = {}  # by a script's here-documents
        self.defaulted: dict[str, None] = {}  # variables that were taken to be unset
        self.secrets: set[str] = set()
        self._asked: set[str] = set()
        self._steps = 0

    def value(self, name: str) -> str | None:
        self._asked.add(name)
        return self._values.get(name)

    @property
    def unused_values(self) -> list[str]:
        return [name for name in self._values if name not in self._asked]

    def note_secrets(self, settings: Mapping[str, object]) -> None:
        self.secrets |= {one for one in secrets_in(settings) if UNKNOWN not in one}

    def step(self) -> None:
        """Bounds the work, since loops, functions and aliases can make a few lines endless."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise UsageError(f"the text takes over {_MOST_STEPS:,} steps; give only vLLM's part")

    def on_host(self, path: str) -> str:
        """Returns a path that starts beside the text as the scenario has to write it."""
        whole = os.path.normpath(self.folder / path)
        return (
            os.path.join(".", os.path.relpath(whole, self.seen_from)) if self.seen_from else whole
        )

    def text_of(self, name: str, launch: ImportedLaunch | None = None) -> str | None:
        """Returns a file as the launch would see it, or else one of its name beside the text."""
        known = self.written | (launch.files if launch else {})
        if name in known:
            return known[name]
        base = PurePath(name).name
        if base and (same := [text for path, text in known.items() if PurePath(path).name == base]):
            return same[-1]
        for file in self._candidates(name, launch) if UNKNOWN not in base else ():
            is_allowed = self.seen_from or Path(os.path.realpath(file)).is_relative_to(self.folder)
            if is_allowed and os.path.isfile(file):
                self.read[file] = without_marks(read_text(file, "file", MOST_MIB))
                return self.read[file]
        return None

    def _candidates(self, name: str, launch: ImportedLaunch | None) -> Iterator[Path]:
        mounts = launch.mounts if launch else {}
        if mounted := mounted_from(name, {place: one.source for place, one in mounts.items()}):
            yield (self.seen_from or self.folder) / os.path.expanduser(mounted)
        if not (launch and launch.image and os.path.isabs(name)):  # that one is the image's
            yield self.folder / name
        yield self.folder / PurePath(name).name

    def variables_of(self, name: str) -> dict[str, tuple[str | None, bool]] | None:
        """Reads a `.env` file as each name's value, and whether that is in single quotes."""
        if (text := self.text_of(name)) is None:
            return None
        variables = {}
        for entry in parse_stream(io.StringIO(text)):
            if entry.error:
                raise UsageError(f"{name}:{entry.original.line}: this line is no NAME=VALUE")
            if entry.key:
                is_literal = entry.original.string.partition("=")[2].lstrip().startswith("'")
                variables[entry.key] = (entry.value, is_literal)
        self.note_secrets({key: value for key, (value, _) in variables.items()})
        return variables
