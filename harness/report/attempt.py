"""One run of one case, as the reporters see it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.judge.verdict import Verdict, machine_verdict
from harness.record.format import VERDICT, write_json
from harness.topology import Topology

if TYPE_CHECKING:
    from harness.record.format import Manifest
else:  # pydantic carries attempts between processes, and has to leave the manifest as it is
    Manifest = dict[str, Any]


@dataclass
class Attempt:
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
        """What a machine that reads JUnit XML wants to know."""
        manifest, cause = self.manifest, self.verdict.root_cause
        target = manifest.get("target", {})
        known = {
            "vllm_version": target.get("version"),
            "vllm_target": target.get("spec"),
            "image_digest": target.get("image_digest"),
            "topology": self.topology,
            "mode": manifest.get("mode"),
            "device": manifest["device"],
            "runtime": manifest.get("runtime"),
            "stand_ins": "; ".join(self.verdict.stand_ins) or None,
            "known_findings": ", ".join(f.name for f in self.verdict.known_findings) or None,
            "unexpected_pass": "true" if self.verdict.unexpected_pass else None,
            **{f"check.{check}": status for check, status in self.verdict.checks.items()},
            **(
                {
                    name: getattr(cause, name, None)
                    for name in ("kind", "rank", "phase", "signature")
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
