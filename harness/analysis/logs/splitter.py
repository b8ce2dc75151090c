"""One log file for each process, named after its rank as soon as that is known."""

from pathlib import Path

from harness.analysis.logs.roster import Process, Roster
from harness.core.recording.writer import append


class RankLogs:
    """The files in a recording's ranks/ folder, which are written while the case runs."""

    def __init__(self, folder: Path, roster: Roster) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._roster = roster
        self._files: dict[Process, Path] = {}
        self._unwritten: dict[Process, list[bytes]] = {}

    def write(self, process: Process, raw_line: bytes) -> None:
        """Buffers a line, with its line end, until `flush`."""
        self._unwritten.setdefault(process, []).append(raw_line)

    def flush(self) -> None:
        unwritten, self._unwritten = self._unwritten, {}
        for process, lines in unwritten.items():
            append(self._file_of(process), b"".join(lines))

    def settle_names(self) -> None:
        """Gives each file its final name. A title or a parent can name even a silent process."""
        # Twice, since a name can be free only once its earlier holder has moved on.
        for process in self._roster.processes * 2:
            if process in self._files or process.name or process.holds_rank:
                self._file_of(process).touch()

    def _file_of(self, process: Process) -> Path:
        label = self._roster.label(process)
        file, old_file = self._folder / f"{label}.log", self._files.get(process)
        if file == old_file:
            return file
        if file in self._files.values():  # two processes claim one name, and both are kept
            # Its place within its own server, which another server's processes cannot move.
            place = self._roster.of_node(process.node).processes.index(process)
            file = self._folder / f"{label}.{place}.log"
        if old_file:
            old_file.rename(file)
        self._files[process] = file
        return file
