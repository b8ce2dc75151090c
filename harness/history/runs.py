"""A run's folder, as its index describes it."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import AwareDatetime, BaseModel, Field, ValidationError, model_validator

from harness.judge.verdict import Outcome
from harness.record.format import INDEX, require_readable
from harness.report.results import INDEX_FORMAT

SEARCHES = "bisect"


class Shard(BaseModel, frozen=True):
    index: int = Field(ge=1)
    count: int = Field(le=10_000)

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        if self.index > self.count:
            raise ValueError(f"there is no shard {self}")
        return self

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


class Listed(BaseModel):
    """An attempt."""

    case: str
    outcome: Outcome
    folder: str | None = Field(None, pattern=r"^[^/.\x00][^/\x00]*$")  # within the run's own
    seconds: float = 0.0


class Index(BaseModel):
    format: int = INDEX_FORMAT
    started: AwareDatetime | None = None
    ended: AwareDatetime | None = None
    night: str | None = None
    shard: Shard | None = None
    selected: list[str] = []
    in_all_shards: list[str] | None = None
    comparison: bool = False  # of two vLLMs, with another load than its scenarios' own
    attempts: list[Listed]


@dataclass(eq=False)
class Run:
    folder: Path
    started: datetime
    index: Index
    damage: str | None = None  # why its index cannot be read

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def has_ended(self) -> bool:
        """An index from before runs noted their end has no such field."""
        is_open = self.index.ended is None and "ended" in self.index.model_fields_set
        return not (is_open or self.damage)

    def __str__(self) -> str:
        return self.name + (f" (shard {self.index.shard})" if self.index.shard else "")


def runs_in(results: Path) -> list[Run]:
    """Oldest first. A run that was killed before it wrote an index is one too."""
    folders = [f for f in results.iterdir() if f.is_dir()] if results.is_dir() else []
    runs = [read_run(f) for f in folders if f.name != SEARCHES and is_run(f)]
    runs = [run for run in runs if not run.index.comparison]
    return sorted(runs, key=lambda run: (run.started, run.name))


def is_run(folder: Path) -> bool:
    return (folder / INDEX).exists() or (folder.is_dir() and _time_in_name(folder) is not None)


def read_run(folder: Path) -> Run:
    index, damage = Index(attempts=[]), None
    try:
        index = Index.model_validate_json((folder / INDEX).read_bytes())
    except (OSError, ValidationError) as error:
        damage = in_brief(error)
    require_readable(folder, index.format, INDEX_FORMAT)
    started = index.started or _time_in_name(folder)
    started = started or datetime.fromtimestamp(folder.stat().st_mtime, UTC)
    return Run(folder, started.astimezone(UTC), index, damage)


def in_brief(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
    if isinstance(error, OSError) and error.filename:
        return f"{Path(error.filename).name}: {error.strerror}"
    return f"{type(error).__name__}: {error}"


def _time_in_name(folder: Path) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(folder.name[:16], "%Y%m%d-%H%M%S-").replace(tzinfo=UTC)
    return None
