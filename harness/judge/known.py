"""What is known already: vLLM's own shutdown flaws, and a scenario's `known_failure`."""

import re
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

from ruamel.yaml import YAML

from harness.dialect.versions import in_range
from harness.judge.problem import Problem
from harness.judge.story import Story
from harness.judge.verdict import KnownFinding
from harness.kinds import Kind
from harness.scenario.expectations import KnownFailure, Pattern, VersionRange
from harness.scenario.values import Section


class KnownFlaw(Section):
    """An entry of dialect/known_findings.yaml. Every part of its scope is required."""

    name: str
    kind: Kind
    message: Pattern
    versions: VersionRange
    device: str
    mode: str
    topologies: list[str]
    nodes: int
    reason: str

    def explains(self, problem: Problem, story: Story) -> bool:
        manifest = story.manifest
        here = (manifest["device"], manifest["mode"], len(manifest["nodes"]))
        return (
            here == (self.device, self.mode, self.nodes)
            and str(story.topology) in self.topologies
            and in_range(story.version, self.versions)
            and problem.kind is self.kind
            and re.search(self.message, problem.mentions()) is not None
        )


@cache
def known_flaws() -> list[KnownFlaw]:
    text = resources.files("harness.dialect").joinpath("known_findings.yaml").read_text("utf-8")
    return [KnownFlaw(**entry) for entry in YAML(typ="safe", pure=True).load(text)]


def known_finding(problem: Problem, story: Story) -> KnownFinding | None:
    """Only the normal stop of a server that had worked can have a known finding."""
    if problem.time < story.signalled or story.was_broken_before_stop:
        return None
    for flaw in known_flaws():
        if flaw.explains(problem, story):
            return KnownFinding(name=flaw.name, reason=flaw.reason, message=problem.message)
    return None


def applicable_known_failures(story: Story) -> list[KnownFailure]:
    entries: list[dict[str, Any]] = story.manifest["scenario"]["known_failure"]
    return [
        known
        for known in map(KnownFailure.model_validate, entries)
        if known.device in (None, story.manifest["device"])
        and (known.versions is None or in_range(story.version, known.versions))
    ]


def explain_all(causes: Sequence[Problem], known: Sequence[KnownFailure]) -> str | None:
    """The reasons, if every single cause is a known one."""
    reasons = []
    for cause in causes:
        matches = (k for k in known if k.kind is cause.kind)
        match = next((k for k in matches if re.search(k.message, cause.mentions())), None)
        if match is None:
            return None
        reasons.append(match.explanation)
    return " ".join(dict.fromkeys(reasons)) or None
