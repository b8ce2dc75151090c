"""One start of vLLM, as far as a text tells of it."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.scenario.document import KeyPath

MODEL, TOPOLOGY, MODE = "model", "topology", "mode"


class Gap(NamedTuple):
    """A setting that could not be resolved, so the scenario may test something else."""

    name: str  # of the flag, variable or file
    cause: str
    key: KeyPath = ()  # a scenario that sets this key closes the gap
    marks: str = ""  # of the values that would close it

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}" if self.cause else self.name


class Mount(NamedTuple):
    """What a container has at one path."""

    source: str  # a path on the host, or else a volume's name
    is_read_only: bool = False


@dataclass
class ImportedLaunch:
    """The flags, variables and container of one vLLM command, or of a log's account of it."""

    source: str  # in words
    flags: dict[str, Any] = field(default_factory=dict)  # by their long names
    env: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # only for the scripts that start it
    is_closed: bool = False  # whether those two are all that is set, as in a container
    # False if the text may show only some of the flags, so that a missing one proves nothing.
    is_whole: bool = True
    is_offline: bool = False
    line: int = 0  # of a report, whose launches are counted in their order
    condition: str = ""  # the mark of an open branch that it lies in
    folder: str = ""  # the working directory; a relative one starts beside the text
    image: str | None = None
    mounts: dict[str, Mount] = field(default_factory=dict)  # by the path inside
    files: dict[str, str] = field(default_factory=dict)  # the text of a ConfigMap's, by path
    keys: dict[str, Any] = field(default_factory=dict)  # of the scenario, as they are
    role: str | None = None
    names: list[str] = field(default_factory=list)  # which may tell its role, the nearest last
    can_transfer: bool = False  # KV cache, even without a flag that says so
    is_worker: bool = False  # a further node of another launch
    replicas: int = 1
    nodes: int | str | None = None  # of its job or its group of pods; a mark if they are unknown
    gpus_per_node: int | None = None
    fills_nodes: bool = False  # it takes as many nodes as its ranks need
    assumed: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)

    def copy(self) -> "ImportedLaunch":
        fields = {name: copy.copy(value) for name, value in vars(self).items()}
        fields["keys"] = copy.deepcopy(self.keys)
        return ImportedLaunch(**fields)

    def path_of(self, name: str) -> str:
        """Returns a path as seen from the text's own folder."""
        return name if name.startswith("~") else os.path.join(self.folder, name)

    def note_further_node(self, worker: "ImportedLaunch", flags: Sequence[str] = ()) -> None:
        """Lists what a worker has, and this head has not."""
        names = [*flags, *(name for name, one in worker.env.items() if self.env.get(name) != one)]
        names += [place for place, one in worker.mounts.items() if self.mounts.get(place) != one]
        names += ["the image"] if worker.image not in (None, self.image) else []
        self.left_out += [f"{name} of a further node: each gets the head's" for name in names]

    @property
    def container(self) -> dict[str, Any]:
        section: dict[str, Any] = self.keys.setdefault("container", {})
        return section


def count(value: Any) -> int | None:
    """Returns a whole number that is written as one or as text."""
    text = str(value).strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
