"""What an import may read besides its text: the files beside it, and the values of `--set`."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath

from dotenv.parser import parse_stream

from harness.core.errors import UsageError
from harness.core.recording.secrets import secrets_in
from harness.core.text import read_text
from harness.scenario.importing.launch import Gap, ImportedLaunch
from harness.scenario.importing.unknowns import MARK, UNKNOWN, unknown, without_marks
from harness.scenario.sections import mounted_from

MOST_MIB = 4
CHANGED = unknown("the:text that a program writes")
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

    def write(self, name: str, text: str, appends: bool) -> None:
        """Keeps what a script writes to a file."""
        start = CHANGED if os.path.isfile(self.folder / name) else ""
        before = self.written.pop(name, start)
        self.written[name] = (before[:100_000] if appends else "") + text

    def advice(self, name: str) -> str:
        """Says what to do about a file that `text_of` did not give."""
        base = PurePath(name).name
        if _named(base, self.written):
            return "the script changes it, so only a run knows its text"
        return "put it beside the text"

    def text_of(
        self, name: str, launch: ImportedLaunch | None = None, is_outside: bool = False
    ) -> str | None:
        """Returns a file as the launch would see it, or else one of its name beside the text.

        A file that `is_outside` is read by whatever starts the launch's container.
        """
        launch, base = launch or ImportedLaunch(""), PurePath(name).name
        known, path = self.written | ({} if is_outside else launch.files), launch.path_of(name)
        same = _named(base, known)
        exact = [one for one in same if os.path.normpath(one) == os.path.normpath(path)]
        if same:
            text = known[(exact or same)[-1]]
            return None if CHANGED in text else text
        if UNKNOWN in base:
            return None
        files = [*self._candidates(path, ImportedLaunch("") if is_outside else launch)]
        for file in (*files, self.folder / base):
            is_allowed = self.seen_from or Path(os.path.realpath(file)).is_relative_to(self.folder)
            if is_allowed and os.path.isfile(file):
                if file not in files and not MARK.fullmatch(os.path.dirname(name)):
                    self._note_stand_in(path, files, launch)
                self.read[file] = without_marks(read_text(file, "file", MOST_MIB))
                return self.read[file]
        return None

    @staticmethod
    def _note_stand_in(path: str, files: list[Path], launch: ImportedLaunch) -> None:
        base = PurePath(path).name
        if ".." in PurePath(path).parts and any(map(os.path.isfile, files)):
            cause = f"it is outside the text's folder, so the {base} beside the text was read"
            launch.gaps.append(Gap(path, f"{cause}; `extends` reads the right one"))
        else:
            launch.assumed.append(f"the {base} beside the text is {path}")

    def _candidates(self, name: str, launch: ImportedLaunch) -> Iterator[Path]:
        sources = {place: one.source for place, one in launch.mounts.items()}
        if mounted := mounted_from(os.path.normpath(name), sources):
            yield (self.seen_from or self.folder) / os.path.expanduser(mounted)
        if not (launch.image and os.path.isabs(name)):  # that one is the image's
            yield self.folder / os.path.expanduser(name)

    def has_folder(self, path: str, launch: ImportedLaunch) -> bool:
        """Whether this machine shows that the launch has such a folder."""
        is_the_images = launch.image and not os.path.isabs(path)
        return not is_the_images and any(map(os.path.isdir, self._candidates(path, launch)))

    def variables_of(
        self, name: str, launch: ImportedLaunch | None = None
    ) -> dict[str, tuple[str | None, bool]] | None:
        """Reads a `.env` file as each name's value, and whether that is in single quotes."""
        if (text := self.text_of(name, launch, is_outside=True)) is None:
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


def _named(base: str, paths: Iterable[str]) -> list[str]:
    end = f"/{base}"
    return [path for path in paths if base and (path == base or path.endswith(end))]
