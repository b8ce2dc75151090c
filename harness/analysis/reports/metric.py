"""The names and units of speed figures."""

from typing import NamedTuple

OF_A_LOAD = {
    "throughput": "throughput",
    "ttft_p50": "median TTFT",
    "ttft_p99": "p99 TTFT",
    "itl_p50": "median ITL",
    "itl_p99": "p99 ITL",
    "e2e_p50": "median E2E latency",
    "e2e_p99": "p99 E2E latency",
}


class Metric(NamedTuple):
    """One figure of a case's speed, such as its startup time or a load's throughput."""

    name: str
    load: int | None = None  # the pattern's place in the scenario's load

    def format(self, value: float) -> str:
        if self.name == "throughput":
            return f"{value:,.{0 if value >= 100 else 1}f} tokens/s"
        return f"{value:.1f} s" if value >= 1 else f"{value * 1000:.3g} ms"

    def __str__(self) -> str:
        which = f" of load {self.load + 1}" if self.load else ""
        return OF_A_LOAD.get(self.name, "startup time") + which
