"""From a run's recordings to observations. One that cannot be read never counts as a pass."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pydantic import TypeAdapter

from harness.cache import digest
from harness.history.builds import Build
from harness.history.manifests import check_manifest
from harness.history.observation import Observation
from harness.history.runs import Listed, Run, in_brief
from harness.history.setting import requirements_of, setting_of
from harness.judge.verdict import Check, Failure, Outcome, Verdict, machine_verdict
from harness.kinds import Kind
from harness.record.format import JUNIT, VERDICT, read_manifest

DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError)
_VERDICT = TypeAdapter(Verdict)
_LISTS_OF_FAILURES = ("other_failures", "consequences", "notes")
_KINDS, _CHECKS = frozenset(Kind), frozenset(Check)


def observations_of(run: Run) -> Iterator[Observation]:
    numbers: Counter[str] = Counter()
    for listed in run.index.attempts:
        numbers[listed.case] += 1
        seen = Observation(run, listed.case, Verdict(outcome=listed.outcome), listed.seconds)
        damage: str | None = "it has no recording"
        if listed.folder:
            try:
                damage = _fill_in(seen, run.folder / listed.folder)
            except DAMAGE as error:
                damage = f"its recording cannot be read ({in_brief(error)})"
        if damage:
            seen.verdict = _from_the_index(run, listed, numbers[listed.case], damage)
        yield seen


def _fill_in(seen: Observation, folder: Path) -> str | None:
    manifest = read_manifest(folder)
    check_manifest(manifest)
    build = Build.of(manifest["target"]) if "target" in manifest else None
    seen.setting, seen.requirements = setting_of(manifest), requirements_of(manifest)
    seen.folder, seen.build = folder, build
    verdict = read_verdict(json.loads((folder / VERDICT).read_bytes()))
    if verdict.outcome is not seen.verdict.outcome:
        return f"the index says {seen.verdict.outcome}, and its verdict {verdict.outcome}"
    is_unexplained = verdict.outcome is Outcome.FAILED and not verdict.root_cause
    if is_unexplained or (verdict.has_run and not build):
        return "its recording is incomplete"
    seen.verdict = verdict
    return None


def read_verdict(fields: dict[str, Any]) -> Verdict:
    """A newer harness may know more kinds and checks. Such a kind keeps its name."""
    given = [fields.get("root_cause"), *(f for k in _LISTS_OF_FAILURES for f in fields.get(k, ()))]
    kinds = [failure["kind"] for failure in given if failure]
    for failure in given:
        if failure and failure["kind"] not in _KINDS:
            failure["kind"] = Kind.PYTHON_EXCEPTION
    fields["checks"] = {k: v for k, v in fields.get("checks", {}).items() if k in _CHECKS}
    verdict = _VERDICT.validate_python(fields)
    read = [verdict.root_cause, *(f for k in _LISTS_OF_FAILURES for f in getattr(verdict, k))]
    for found, kind in zip(filter(None, read), kinds, strict=True):
        found.kind = Kind(kind) if kind in _KINDS else kind
    return verdict


def _from_the_index(run: Run, listed: Listed, number: int, damage: str) -> Verdict:
    if listed.outcome is Outcome.PASSED:
        return machine_verdict(f"it is listed as passed, but {damage}")
    message = _message_in_junit(run, listed.case, number) or damage
    if listed.outcome is Outcome.SKIPPED:
        return Verdict(outcome=Outcome.SKIPPED, reason=message)
    if listed.outcome is not Outcome.FAILED:
        return machine_verdict(message.removeprefix(f"{Kind.MACHINE}: "))
    message = damage if message == damage else f"{damage}; the run said: {message}"
    cause = Failure(kind=Kind.MACHINE, message=message, signature=f"none:{digest(listed.case)}")
    return Verdict(outcome=Outcome.FAILED, root_cause=cause)


def _message_in_junit(run: Run, case: str, number: int) -> str | None:
    """The only account of an attempt that has no folder."""
    name = case + (f" #{number}" if number > 1 else "")
    with suppress(OSError, ElementTree.ParseError):
        for test in ElementTree.parse(run.folder / JUNIT).iter("testcase"):
            if test.get("name") == name:
                return next(filter(None, (child.get("message") for child in test)), None)
    return None
