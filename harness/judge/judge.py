"""The verdict as a pure function of a recording. A pass needs evidence and a closing event."""

import math

from harness.judge import known
from harness.judge.causes import independent_causes
from harness.judge.conclusion import conclude
from harness.judge.crashes import crashes, remarks
from harness.judge.leftovers import leftover_problems
from harness.judge.problem import Problem
from harness.judge.requests import request_problems
from harness.judge.speed import limit_problems, load_figures
from harness.judge.startup import startup_problems
from harness.judge.story import Story
from harness.judge.verdict import Check, KnownFinding, Outcome, Status, Verdict
from harness.kinds import Kind
from harness.logs.rules import RuleBook
from harness.record.format import EventKind
from harness.record.reader import Recording


def judge(recording: Recording, rules: RuleBook) -> Verdict:
    stand_ins = recording.manifest["stand_ins"]
    if skipped := recording.first(EventKind.SKIPPED):
        return Verdict(outcome=Outcome.SKIPPED, reason=skipped["reason"], stand_ins=stand_ins)

    story = Story(recording, rules)
    problems, known_findings = _set_aside_known_findings(_problems(story), story)
    asides = remarks(story)
    causes = _faults(story, has_problems=bool(problems)) + independent_causes(problems, asides)
    verdict = conclude(story, causes, problems, asides)
    verdict.checks = _checks(story, problems, is_error=verdict.outcome is Outcome.ERROR)
    verdict.known_findings, verdict.stand_ins = known_findings, stand_ins
    verdict.load = list(load_figures(story).values())
    verdict.vllm_version = story.version or None

    if verdict.has_run and (expected := known.applicable_known_failures(story)):
        verdict.unexpected_pass = not causes
        verdict.reason = known.explain_all(causes, expected) if causes else expected[0].explanation
        verdict.expected = bool(causes and verdict.reason)
    return verdict


def _problems(story: Story) -> list[Problem]:
    problems = crashes(story)
    has_crashed = any(p.is_fatal and p.time < story.signalled for p in problems)
    problems += startup_problems(story)
    problems += request_problems(story, has_crashed)
    problems += limit_problems(story)
    problems += leftover_problems(story)
    return sorted(problems, key=lambda problem: problem.time)


def _set_aside_known_findings(
    problems: list[Problem], story: Story
) -> tuple[list[Problem], list[KnownFinding]]:
    found = {problem: known.known_finding(problem, story) for problem in problems}
    by_name = {finding.name: finding for finding in found.values() if finding}
    kept = [problem for problem in problems if story.manifest["strict"] or not found[problem]]
    return kept, list(by_name.values())


def _faults(story: Story, has_problems: bool) -> list[Problem]:
    """What went wrong with the run itself."""
    recording = story.recording
    faults = [(Kind.INTERRUPTED, e["reason"]) for e in recording.all(EventKind.INTERRUPTED)]
    faults += [(Kind.MACHINE, e["message"]) for e in recording.all(EventKind.MACHINE_ERROR)]
    if not recording.first(EventKind.CLOSED):
        faults.append((Kind.INTERRUPTED, "the recording breaks off"))
    if not (faults or has_problems or all(_completed(story).values())):
        faults.append((Kind.MACHINE, "the run ended early, and the recording does not show why"))
    return [Problem(kind, math.inf, message, is_machine=True) for kind, message in faults]


def _completed(story: Story) -> dict[Check, bool]:
    recording = story.recording
    memory_samples = len(recording.all(EventKind.GPU_MEMORY))
    return {
        Check.STARTUP: story.ready < math.inf,
        Check.LOAD: story.load_done < math.inf,
        Check.SHUTDOWN: recording.first(EventKind.LEFTOVERS) is not None
        and (story.manifest["device"] == "cpu" or memory_samples == 2),
    }


def _checks(story: Story, problems: list[Problem], is_error: bool) -> dict[Check, Status]:
    checks = dict.fromkeys(Check, Status.NOT_RUN)
    if not story.recording.first(EventKind.SPAWNED):
        return checks
    completed = _completed(story)
    unfinished = next((check for check, is_done in completed.items() if not is_done), None)
    checks |= {check: Status.PASSED for check, is_done in completed.items() if is_done}
    if unfinished:
        checks[unfinished] = Status.ERROR if is_error else Status.FAILED
    tops = [exit for exit in story.detector.exits if exit.process.is_top]
    if len(tops) == len(story.manifest["nodes"]) and tops[-1].time < story.signalled:
        checks[Check.SHUTDOWN] = Status.NOT_RUN  # there was no server left to stop
    if completed[Check.SHUTDOWN]:
        checks[Check.ILLEGAL_MEMORY_ACCESS] = Status.PASSED

    for problem in problems:
        check = problem.check or story.check_at(problem.time)
        if problem.kind is Kind.ILLEGAL_MEMORY_ACCESS:
            checks[Check.ILLEGAL_MEMORY_ACCESS] = Status.FAILED
            if check is not Check.SHUTDOWN:
                continue
        if checks[check] is not Status.ERROR:
            checks[check] = Status.ERROR if problem.is_machine else Status.FAILED
    if story.listening == math.inf:
        checks[Check.SHUTDOWN] = Status.NOT_RUN  # a failed start gets no time for a proper stop
    return checks
