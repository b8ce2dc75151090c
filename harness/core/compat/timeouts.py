"""The timeouts inside vLLM, torch and Ray that can run out before a scenario's own."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from harness.core.compat.versions import Feature, has

# So that the harness's timeout comes first, and it can take stacks before vLLM ends the ranks.
_MARGIN = 60
_LONGEST = 2_147_483  # seconds; vLLM polls for a signed 32-bit count of milliseconds

WORKER_GRACE = "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"
DEFAULT_WORKER_GRACE = 5
_FIXED_WORKER_GRACE = 4  # before there was a variable
STEP_TIMEOUT = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"

# The exceptions of those that no rule calls a hang.
COORDINATOR_TIMED_OUT = "failed to report ZMQ addresses"
TIMED_OUT = re.compile(rf"[\w.]*Timeout(?:Error|Expired)\b|.*{COORDINATOR_TIMED_OUT}")

Use = Literal["always", "coordinator", "gloo", "nccl", "ray"]


@dataclass(frozen=True)
class InnerTimeout:
    """One of vLLM's own timeouts, which must not run out before the scenario's."""

    name: str  # a variable, or a flag with its dashes
    default: int  # seconds
    versions: str
    use: Use = "always"  # what a case must have for it to matter
    is_of_startup: bool = False  # the others bound a step, which the first requests take too
    longest_default: int = 0  # where it also replaces a longer one

    @property
    def flag(self) -> str | None:
        return self.name[2:] if self.name.startswith("--") else None

    def raised_for(self, startup: float, stall: float) -> int | None:
        """Returns the value that it needs, or None if the default is long enough."""
        needed = math.ceil(startup if self.is_of_startup else max(startup, stall)) + _MARGIN
        if needed <= self.default:
            return None
        return min(max(needed, self.longest_default), _LONGEST)


INNER_TIMEOUTS = (
    InnerTimeout("VLLM_ENGINE_READY_TIMEOUT_S", 600, ">=0.14", is_of_startup=True),
    InnerTimeout(
        "--data-parallel-coordinator-startup-timeout-seconds",
        120,
        ">=0.35",
        "coordinator",
        is_of_startup=True,
    ),
    InnerTimeout(STEP_TIMEOUT, 300, ">=0.9.2"),
    InnerTimeout("VLLM_ENGINE_ITERATION_TIMEOUT_S", 60, "<0.11"),  # of the V0 engine
    # A group with both NCCL and gloo has gloo's default.
    InnerTimeout("--distributed-timeout-seconds", 600, ">=0.18", "nccl", longest_default=1800),
    InnerTimeout("--cpu-distributed-timeout-seconds", 1800, ">=0.22", "gloo"),
    # Older releases of torch allow ten minutes.
    InnerTimeout("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", 480, ">=0", "nccl", longest_default=600),
    # Ray's compiled graphs. vLLM itself raises the first from Ray's 10 s.
    InnerTimeout("RAY_CGRAPH_get_timeout", 300, ">=0.8.2,<0.33", "ray"),
    InnerTimeout("RAY_CGRAPH_submit_timeout", 10, ">=0.8.2,<0.33", "ray"),
)


def worker_grace(version: str, env: dict[str, str]) -> float:
    """The seconds that an engine gives its workers to exit, before it signals them."""
    if not has(version, Feature.WORKER_GRACE):
        return _FIXED_WORKER_GRACE
    try:
        return int(env.get(WORKER_GRACE, DEFAULT_WORKER_GRACE))
    except ValueError:  # masked, so it may have been any
        return math.inf
