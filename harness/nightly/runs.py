"""A run's folder as its index describes it, and whether its manifests are whole."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any, NotRequired, Self, get_args, get_origin, get_type_hints, is_typeddict

from pydantic import AwareDatetime, BaseModel, Field, ValidationError, create_model, model_validator

from harness.core.recording.format import INDEX, Manifest, Validation, require_readable
from harness.core.verdict import Outcome
from harness.run.results import INDEX_FORMAT

SEARCHES = "bisect"


_OF_A_LAUNCH = ("runtime", "mode", "model")  # these come with `target`


class Shard(BaseModel, frozen=True):
    """One of the `count` parts into which `--shard` splits the cases, numbered from 1."""

    index: int = Field(ge=1)
    count: int = Field(le=10_000)

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        if self.index > self.count:
            raise ValueError(f"there is no shard {self}")
        return self

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


class IndexEntry(BaseModel):
    """One attempt, as a run's index lists it."""

    case: str
    outcome: Outcome
    folder: str | None = Field(None, pattern=r"^[^/.\x00][^/\x00]*$")  # within the run's own
    seconds: float = 0.0


class Index(BaseModel):
    """A run's index file: when it ran, which cases it selected, and how each attempt ended."""

    format: int = INDEX_FORMAT
    started: AwareDatetime | None = None
    ended: AwareDatetime | None = None
    night: str | None = None
    shard: Shard | None = None
    selected: list[str] = []
    in_all_shards: list[str] | None = None
    comparison: bool = False  # of two vLLMs, with another load than its scenarios' own
    url: str | None = None  # of the running server that it tested
    attempts: list[IndexEntry]

    @model_validator(mode="after")
    def _apart_from_full_runs(self) -> Self:
        """Under a name of its own, a partial run can neither fix, repeat nor replace a full one."""
        if self.url:
            at = f" at {self.url}"
            self.selected = [case + at for case in self.selected]
            self.in_all_shards = self.in_all_shards and [case + at for case in self.in_all_shards]
            for entry in self.attempts:
                entry.case += at
        return self


@dataclass(eq=False)
class Run:
    """The results folder of one `vllm-harness run` or pytest session."""

    folder: Path
    started: datetime
    index: Index
    damage: str | None = None  # why its index cannot be read

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def has_own_name(self) -> bool:
        """Whether its folder is still named as the harness named it."""
        return _time_in_name(self.folder) is not None

    @property
    def has_ended(self) -> bool:
        """Whether the run finished. An old index without the `ended` field counts as finished."""
        is_open = self.index.ended is None and "ended" in self.index.model_fields_set
        return not (is_open or self.damage)

    def __str__(self) -> str:
        return self.name + (f" (shard {self.index.shard})" if self.index.shard else "")


def runs_in(results: Path) -> list[Run]:
    """Returns the runs, oldest first, including those killed before they wrote an index."""
    folders = [f for f in results.iterdir() if f.is_dir()] if results.is_dir() else []
    runs = [read_run(f) for f in folders if f.name != SEARCHES and is_run(f)]
    return in_order(run for run in runs if not run.index.comparison)


def in_order(runs: Iterable[Run]) -> list[Run]:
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
    """Describes an error from reading a file in one line."""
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


def check_manifest(manifest: Manifest) -> None:
    """Validates the fields that `Manifest` marks, so that damage shows before they are used."""
    _model_of(Manifest, _OF_A_LAUNCH if "target" in manifest else ()).model_validate(manifest)


@cache
def _model_of(section: Any, also_required: tuple[str, ...] = ()) -> type[BaseModel]:
    """Builds a pydantic model from the marked fields of a TypedDict."""
    fields: dict[str, Any] = {}
    for name, hint in get_type_hints(section, include_extras=True).items():
        is_optional = get_origin(hint) is NotRequired
        match get_args(get_args(hint)[0] if is_optional else hint):
            case (inner, Validation(is_strict, least, most)):
                default = None if is_optional and name not in also_required else ...
                limits = Field(default, strict=is_strict or None, ge=least, le=most)
                fields[name] = (_type_for_pydantic(inner), limits)
    return create_model(section.__name__, **fields)


def _type_for_pydantic(hint: Any) -> Any:
    if get_origin(hint) is Sequence:
        return GenericAlias(list, _type_for_pydantic(get_args(hint)[0]))
    if is_typeddict(hint):
        return _model_of(hint) if _model_of(hint).model_fields else dict[str, Any]
    return hint
