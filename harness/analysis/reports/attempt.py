"""One run of one case as the reporters see it, and how often a repeated case failed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core.recording.format import VERDICT, write_json
from harness.core.text import counted
from harness.core.topology import Topology
from harness.core.verdict import Outcome, Verdict, machine_verdict
from harness.scenario.roles import keys_of_role

_Z = 1.96  # for 95%


if TYPE_CHECKING:
    from harness.core.recording.format import Manifest
else:  # pydantic carries attempts between processes, and has to leave the manifest as it is
    Manifest = dict[str, Any]


@dataclass
class Attempt:
    """One run of one case, as the reporters see it."""

    case: str
    manifest: Manifest
    verdict: Verdict = field(default_factory=lambda: machine_verdict("it was never judged"))
    folder: Path | None = None  # None where the results folder cannot be written
    seconds: float = 0.0

    def write_verdict(self) -> None:
        if self.folder:
            write_json(self.folder / VERDICT, self.verdict.as_json())

    @property
    def topology(self) -> Topology:
        return Topology(**self.manifest["topology"])

    @property
    def properties(self) -> dict[str, str]:
        """The properties of its test case in JUnit XML."""
        manifest, cause = self.manifest, self.verdict.root_cause
        target = manifest.get("target", {})
        known = {
            "vllm_version": target.get("version"),
            "vllm_target": target.get("spec"),
            "image_digest": target.get("image_digest"),
            "topology": layout_of(manifest),
            "mode": manifest.get("mode"),
            "device": manifest["device"],
            "runtime": manifest.get("runtime"),
            "stand_ins": "; ".join(self.verdict.stand_ins) or None,
            "not_run": ", ".join(self.verdict.not_run) or None,
            "known_findings": ", ".join(f.name for f in self.verdict.known_findings) or None,
            "unexpected_pass": "true" if self.verdict.unexpected_pass else None,
            **{f"check.{check}": status for check, status in self.verdict.checks.items()},
            **(
                {
                    name: getattr(cause, name, None)
                    for name in ("kind", "role", "replica", "rank", "phase", "signature")
                }
            ),
            **{
                f"load.{number}.{name}": value
                for number, figures in enumerate(self.verdict.load)
                for name, value in asdict(figures).items()
            },
            "kernel": self.verdict.kernel and self.verdict.kernel.name,
            "recording": self.folder,
        }
        return {name: str(value) for name, value in known.items() if value is not None}


def layout_of(manifest: Mapping[str, Any]) -> str:
    """Describes a case's parallel sizes, and with roles those of each."""
    keys = manifest.get("scenario", {})
    if not keys.get("roles"):
        return f"{Topology(**manifest['topology'])}{_balancing(keys)}"
    parts = []
    for role, own in keys["roles"].items():
        server = keys_of_role(keys, role)
        sizes = {k: v for k, v in server["parallel"].items() if k in vars(Topology())}
        replicas = f"{own['replicas']} x " if own.get("replicas", 1) > 1 else ""
        parts.append(f"{replicas}{role} ({Topology(**sizes)}{_balancing(server)})")
    return " + ".join([*parts, *(["router"] if keys.get("router") else [])])


def _balancing(keys: Mapping[str, Any]) -> str:
    how = keys.get("parallel", {}).get("load_balancing", "internal")
    return "" if how == "internal" else f" lb={how}"


@dataclass(frozen=True)
class Rate:
    """How often a case that was repeated failed, with a 95% interval."""

    case: str
    runs: int  # that passed or failed; an error says nothing about vLLM
    failures: int
    errors: int
    rate: float | None
    interval: tuple[float, float] | None

    def __str__(self) -> str:
        errors = f"; {counted(self.errors, 'error')} not counted" if self.errors else ""
        if self.interval is None:
            return f"{self.case}: no failure rate{errors}"
        low, high = self.interval
        spread = f"{self.rate:.0%}; 95% interval {low:.0%} to {high:.0%}"
        return f"{self.case}: failed {self.failures} of {self.runs} ({spread}){errors}"


def failure_rates(attempts: Sequence[Attempt]) -> list[Rate]:
    by_case: dict[str, list[Outcome]] = {}
    for attempt in attempts:
        by_case.setdefault(attempt.case, []).append(attempt.verdict.outcome)
    return [_rate(case, outcomes) for case, outcomes in by_case.items() if len(outcomes) > 1]


def _rate(case: str, outcomes: list[Outcome]) -> Rate:
    failures, errors = outcomes.count(Outcome.FAILED), outcomes.count(Outcome.ERROR)
    runs = failures + outcomes.count(Outcome.PASSED)
    if not runs:
        return Rate(case, 0, 0, errors, None, None)
    interval = wilson_interval(failures, runs)
    return Rate(case, runs, failures, errors, round(failures / runs, 4), interval)


def wilson_interval(failures: int, runs: int) -> tuple[float, float]:
    """Returns the 95% Wilson interval, which holds even with no failures or few runs."""
    centre, scale = failures + _Z**2 / 2, runs + _Z**2
    reach = _Z * math.sqrt(failures * (runs - failures) / runs + _Z**2 / 4)
    return abs(round((centre - reach) / scale, 4)), round((centre + reach) / scale, 4)
