"""One start of vLLM, as far as a text tells of it."""

from dataclasses import dataclass, field
from typing import Any

# Stands in a value for what only a shell would know: an unset variable, or a command's output.
UNKNOWN = "\0"
UNREAD = "?"  # a flag's name for words that could not be placed, and may have been any flags
MODEL, TOPOLOGY, MODE = "model", "topology", "mode"


@dataclass
class ImportedLaunch:
    """The flags, variables and container of one vLLM command, or of a log's account of it."""

    source: str  # in words
    flags: dict[str, Any] = field(default_factory=dict)  # by their long names
    env: dict[str, str] = field(default_factory=dict)
    # False if the text may show only some of the flags, so that a missing one proves nothing.
    is_whole: bool = True
    is_offline: bool = False
    image: str | None = None
    mounts: dict[str, str] = field(default_factory=dict)  # the host's path, by the container's
    keys: dict[str, Any] = field(default_factory=dict)  # of the scenario, as they are
    assumed: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
