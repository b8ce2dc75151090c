"""The text of a report, in the shape of vLLM's bug template."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from harness.bundle.standalone import SCRIPT
from harness.judge.verdict import Verdict
from harness.record.format import Manifest
from harness.replay.differences import facts_of, is_minor
from harness.report.evidence import facts
from harness.report.failures import evidence, row, summary
from harness.report.markdown import block, code, folded
from harness.text import shorten
from harness.topology import Topology

GITHUB_LIMIT, _TITLE_LIMIT = 65_536, 256  # characters


@dataclass(frozen=True)
class Report:
    """All of it is redacted already."""

    manifest: Manifest
    verdict: Verdict
    scenario: str
    script_case: dict[str, Any]
    script_gaps: list[str]
    log: list[str]  # around the error
    zip_name: str

    @property
    def title(self) -> str:
        cause, manifest = self.verdict.root_cause, self.manifest
        what = " ".join(cause.message.split()) if cause else ""
        what = shorten(what, 120) + (f" in {cause.function}" if cause and cause.function else "")
        where = f"{Topology(**manifest['topology'])}, {manifest['mode']}, {manifest['device']}"
        return shorten(f"[Bug]: {what} ({where}, v{manifest['target']['version']})", _TITLE_LIMIT)

    def environment(self, is_whole: bool) -> list[str]:
        known = facts_of(self.manifest).items()
        return [f"{name}: {value}" for name, value in known if is_whole or not is_minor(name)]

    def text(self) -> str:
        """The longest parts give way first. The zip has them whole."""
        room = GITHUB_LIMIT // 2
        while len(text := "\n\n".join(self._parts(room)) + "\n") > GITHUB_LIMIT:
            room = room * 3 // 4
        return text

    def _parts(self, room: int) -> Iterator[str]:
        def fitted(lines: list[str], language: str = "text") -> str:
            return block([shorten("\n".join(lines), room)], language)

        cause, target = self.verdict.root_cause, self.manifest["target"]
        assert cause
        yield "### Your current environment"
        yield folded("As recorded with the failure", fitted(self.environment(is_whole=False)))
        yield "### 🐛 Describe the bug"
        yield code(summary(cause))
        setting = f"{Topology(**self.manifest['topology'])}, {self.manifest['mode']}"
        rows = [("vLLM", f"{target['version']} ({target['spec']})"), ("Set-up", setting)]
        rows += [("Stand-in", note) for note in self.verdict.stand_ins[:10]]
        yield "\n".join(f"- **{label}**: {code(shorten(text, 300))}" for label, text in rows)
        yield fitted([*evidence(self.verdict), *starmap(row, facts(self.verdict))])
        yield "#### To reproduce"
        name = shlex.quote(self.zip_name)
        yield "The attached zip has a script that needs only vLLM, and each rank's log."
        yield block([f"unzip {name} -d bug && python bug/{SCRIPT}"], "sh")
        if self.script_gaps:
            gaps = "; ".join(self.script_gaps)
            yield f"The script does not: {gaps}. For that, use {code(f'vllm-harness run {name}')}."
        yield folded("What it starts", fitted([*self._commands()], "sh"))
        yield folded("The scenario", fitted(self.scenario.splitlines(), "yaml"))
        if self.log:
            yield folded("The log around the error", fitted(self.log))

    def _commands(self) -> Iterator[str]:
        model = self.script_case["model"]
        values = {"{vllm}": "vllm", "{python}": "python", "{port}": "8000", "{model}": model}
        for node in self.script_case["nodes"]:
            yield from (f"{name}={shlex.quote(value)} \\" for name, value in node["env"].items())
            yield shlex.join(values.get(word, word) for word in node["command"])
