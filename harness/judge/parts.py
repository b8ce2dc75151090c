"""One verdict from a case's own launch and those of its restart and its reference."""

from dataclasses import replace

from harness.judge.verdict import Check, Outcome, Status, Verdict, machine_verdict
from harness.record.format import COMBINED_LOG, REFERENCE, RESTART, EventKind
from harness.record.reader import Recording


def owed(recording: Recording, verdict: Verdict) -> list[str]:
    """A case that is red already needs no more GPU time. A known failure is not red."""
    has_worked = verdict.outcome is Outcome.PASSED or (
        verdict.expected and recording.first(EventKind.LOAD_DONE) is not None
    )
    scenario = recording.manifest["scenario"]
    is_asked = {
        RESTART: scenario.get("shutdown", {}).get("restart"),
        REFERENCE: (scenario.get("outputs") or {}).get("reference"),
    }
    return [name for name in is_asked if is_asked[name] and has_worked]


def is_sound_reference(verdict: Verdict) -> bool:
    """How it stopped has no bearing on what it said."""
    needed = (Check.STARTUP, Check.LOAD, Check.ILLEGAL_MEMORY_ACCESS)
    return verdict.has_run and all(verdict.checks[check] is Status.PASSED for check in needed)


def with_restart(first: Verdict, second: Verdict) -> Verdict:
    findings = {finding.name: finding for finding in first.known_findings + second.known_findings}
    first = replace(first, known_findings=list(findings.values()))
    if second.outcome is Outcome.PASSED or (second.expected and first.expected):
        return first
    checks = {
        c: s if s in (Status.FAILED, Status.ERROR) else first.checks[c]
        for c, s in second.checks.items()
    }
    if not second.has_run and Status.ERROR not in checks.values():
        checks[Check.STARTUP] = Status.ERROR
    return replace(_from_part(second, RESTART, first), checks=checks)


def with_failed_reference(own: Verdict, reference: Verdict) -> Verdict:
    """Nothing could be compared, and that is not the fault of the vLLM under test."""
    checks = own.checks | {Check.LOAD: Status.ERROR}
    verdict = _from_part(reference, REFERENCE, own)
    verdict.shutdown_failures = []  # an entry for them would excuse the vLLM under test
    return replace(verdict, outcome=Outcome.ERROR, expected=False, reason=None, checks=checks)


def missing(name: str) -> Verdict:
    return machine_verdict(f"the {name} never ran")


def _from_part(part: Verdict, name: str, own: Verdict) -> Verdict:
    for failure in (*part.causes, *part.consequences, *part.notes):
        failure.file = f"{name}/{COMBINED_LOG}"
    if part.kernel and part.kernel.dump:
        part.kernel.dump = f"{name}/{part.kernel.dump}"
    earlier = own.causes if own.root_cause else []
    return replace(
        part,
        part=name,
        other_failures=part.other_failures + earlier,
        load=own.load,
        outputs=own.outputs,
        ending=own.ending,
        known_findings=own.known_findings,
        stand_ins=own.stand_ins,
        vllm_version=own.vllm_version,
    )
