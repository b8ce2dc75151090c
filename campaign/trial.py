"""One run of the campaign, and what a sound harness makes of it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Expected:
    outcomes: tuple[str, ...]
    kinds: tuple[str, ...] = ()  # of the root cause; none where it does not matter
    ranks: tuple[int | None, ...] = ()
    phase: str | None = None
    servers: tuple[tuple[str | None, int | None], ...] = ()  # each a role and a replica
    process: str = ""  # the end of its name


PASSES = Expected(("passed",))
MACHINE = Expected(("error",))
INTERRUPTED = Expected(("error",), ("interrupted",))


@dataclass(frozen=True)
class Roles:
    """The replica that has a trial's ranks and faults. It is the last of its role."""

    role: str
    replica: int
    has_router: bool
    kills_the_other: bool  # role, as the scenario's own fault

    def keys(self, parallel: dict[str, int], env: dict[str, str]) -> dict[str, Any]:
        """Gives the scenario's keys that put these sizes and variables into the role."""
        other = "decode" if self.role == "prefill" else "prefill"
        faults = f"long-is-first {env['DOUBLE_FAULTS']}"
        own = {"DOUBLE_FAULTS": faults} | ({"DOUBLE_STRUCK": "1"} if self.replica else {})
        struck = {"parallel": parallel, "replicas": self.replica + 1, "env": own}
        # Elsewhere a slow decoder would outlast it.
        is_waited_out = "misses-notifications" in faults or self.kills_the_other
        lease = {"kv_connector_extra_config": {"kv_lease_duration": 2 if is_waited_out else 300}}
        return {
            "parallel": {},
            "env": env | {"DOUBLE_FAULTS": ""},
            "args": {"kv-transfer-config": lease},
            "roles": {self.role: struck, other: {}},
            **({"router": "vllm-router"} if self.has_router else {}),
            **({"fault": {"kill": other}} if self.kills_the_other else {}),
        }


@dataclass(frozen=True)
class Trial:
    name: str
    runtime: str
    expected: Expected
    parallel: dict[str, int]
    faults: tuple[str, ...] = ()  # of the double
    timeouts: dict[str, float] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)  # further ones of the scenario
    node_per_rank: bool = False
    accident: str | None = None
    roles: Roles | None = None
    chance: float = 0.0  # between 0 and 1, for whatever its accident leaves to chance
