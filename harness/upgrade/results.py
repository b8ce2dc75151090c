"""One results folder for both sides."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.record.format import INDEX, write_json
from harness.report.attempt import Attempt
from harness.report.results import Results
from harness.upgrade.pair import Side


class BothResults(Results):
    """The comparison writes junit.xml, since a failure of OLD is none of this run's."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.side = Side.OLD  # whose turn it is
        self._sides: dict[int, Side] = {}

    def begin(self, selected: list[str], shard: tuple[int, int] | None, night: str | None) -> None:
        super().begin(selected, shard, night)
        # One process runs it all, and two sides of one name must not share a pinned target.
        if self.shared:
            self.shared.rmdir()
        self.shared = None

    def new_folder(self, case_id: str, fill: Callable[[Path], None] | None = None) -> Path:
        return super().new_folder(f"{case_id} {self.side}", fill)

    def add(self, attempt: Attempt) -> None:
        self._sides[id(attempt)] = self.side
        super().add(attempt)

    def summary(self) -> dict[str, Any]:
        entries = zip(self._index(), self.in_order, strict=True)
        return {"attempts": [entry | {"side": self._sides[id(x)]} for entry, x in entries]}

    def _write(self) -> None:
        write_json(self.folder / INDEX, self._head() | {"comparison": True} | self.summary())
