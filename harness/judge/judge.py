"""The verdict as a pure function of a recording. A pass needs evidence and a closing event."""

import math

from harness.judge import gpus, kernel, known, outputs, parts
from harness.judge.causes import independent_causes
from harness.judge.conclusion import conclude
from harness.judge.crashes import crashes, remarks
from harness.judge.ending import ending_figures
from harness.judge.leftovers import leak_notes, leftover_problems
from harness.judge.preflight import with_preflight
from harness.judge.problem import Problem
from harness.judge.requests import load_notes, request_problems
from harness.judge.speed import limit_problems, load_figures
from harness.judge.stacks import add_hang, compile_notes
from harness.judge.startup import startup_problems
from harness.judge.starvation import blame_starvation
from harness.judge.story import Story
from harness.judge.unchecked import unchecked_notes
from harness.judge.verdict import Check, KnownFinding, Outcome, Status, Verdict
from harness.kinds import Kind
from harness.logs.rules import RuleBook
from harness.record.format import CROWDED, REFERENCE, RESTART, EventKind
from harness.record.reader import Recording


def judge(recording: Recording, rules: RuleBook) -> Verdict:
    reference = recording.part(REFERENCE)
    of_reference = _judge_launch(reference, rules) if reference else parts.missing(REFERENCE)
    is_sound = parts.is_sound_reference(of_reference)
    verdict = _judge_launch(recording, rules, reference if is_sound else None)
    kernel.add_reruns(verdict, recording, lambda rerun: _judge_launch(rerun, rules))
    verdict = with_preflight(verdict, recording)
    if recording.part(CROWDED):
        verdict.evidence_notes.append(
            f"A first launch beside other cases ended with a file in /dev/shm: see {CROWDED}/"
        )
    owed = parts.owed(recording, verdict)
    if RESTART in owed:
        restart = recording.part(RESTART)
        second = _judge_launch(restart, rules) if restart else parts.missing(RESTART)
        verdict = parts.with_restart(verdict, second)
    if REFERENCE in owed and not (is_sound or verdict.is_unexpected_failure):
        return parts.with_failed_reference(verdict, of_reference)
    return verdict


def parts_owed(recording: Recording, rules: RuleBook) -> list[str]:
    return parts.owed(recording, _judge_launch(recording, rules))


def _judge_launch(
    recording: Recording, rules: RuleBook, reference: Recording | None = None
) -> Verdict:
    stand_ins = recording.manifest["stand_ins"]
    if skipped := recording.first(EventKind.SKIPPED):
        return Verdict(
            outcome=Outcome.SKIPPED, reason=skipped.fields["reason"], stand_ins=stand_ins
        )

    story = Story(recording, rules)
    comparison = outputs.compare(story, reference) if reference else None
    problems, known_findings = _set_aside_known_findings(_problems(story, comparison), story)
    unproven = [problem for problem in problems if problem.kind is Kind.UNPROVEN]
    problems = [problem for problem in problems if problem not in unproven]
    asides = remarks(story)
    causes = _faults(story, has_problems=bool(problems or unproven))
    # When a cluster ends a job, vLLM can feel it before we do: no error then counts as its own.
    if not story.was_evicted:
        causes += blame_starvation(independent_causes(problems, asides), story)
    if hardware := gpus.hardware_problems(story):  # then nothing that vLLM did can be trusted
        causes, problems = hardware, hardware + problems
    expected = known.applicable_known_failures(story)
    # A failure that did show is the verdict, unless it is a known one, which would be green.
    if not causes or known.explain_all(causes, problems, expected, story):
        causes = unproven + causes
    verdict = conclude(story, causes, problems, asides)
    verdict.checks = _checks(story, problems, is_error=verdict.outcome is Outcome.ERROR)
    for problem in unproven:
        if verdict.checks[check := problem.check or story.check_at(problem.time)] is Status.PASSED:
            verdict.checks[check] = Status.ERROR
    verdict.evidence_notes += [problem.message for problem in unproven if problem not in causes]
    verdict.known_findings, verdict.stand_ins = known_findings, stand_ins
    verdict.load = list(load_figures(story).values())
    verdict.outputs = comparison.figures if comparison else outputs.figures_without_reference(story)
    verdict.ending = ending_figures(story)
    verdict.vllm_version = story.version or None
    verdict.evidence_notes += leak_notes(story, causes) + load_notes(story) + compile_notes(story)
    add_hang(verdict, story)
    kernel.add_own_kernel(verdict, story)
    gpus.add_gpus(verdict, story)

    if verdict.has_run and expected:
        verdict.unexpected_pass = not causes
        explained = known.explain_all(causes, problems, expected, story)
        verdict.reason = explained if causes else expected[0].explanation
        verdict.expected = bool(explained)
        verdict.evidence_notes += (
            unchecked_notes(story) if explained else known.uncovered_notes(causes, expected, story)
        )
    if verdict.is_unexpected_failure and not unproven:
        verdict.shutdown_failures = known.shutdown_failures(causes, problems, story)
    return verdict


def _problems(story: Story, comparison: outputs.Comparison | None) -> list[Problem]:
    problems = crashes(story)
    has_crashed = any(p.is_fatal and p.time < story.signalled for p in problems)
    problems += startup_problems(story, has_crashed)
    problems += request_problems(story, has_crashed)
    problems += limit_problems(story)
    problems += outputs.number_problems(story)
    problems += [comparison.problem] if comparison and comparison.problem else []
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
    faults = [(Kind.INTERRUPTED, e.fields["reason"]) for e in recording.all(EventKind.INTERRUPTED)]
    faults += [(Kind.MACHINE, e.fields["message"]) for e in recording.all(EventKind.MACHINE_ERROR)]
    if not recording.first(EventKind.CLOSED):
        faults.append((Kind.INTERRUPTED, "the recording breaks off"))
    is_whole = all(_completed(story).values()) and _ended_as_planned(story)
    if not (faults or has_problems or is_whole):
        faults.append((Kind.MACHINE, "the run ended early, and the recording does not show why"))
    return [
        Problem(kind, math.inf, message, is_machine=True) for kind, message in dict.fromkeys(faults)
    ]


def _ended_as_planned(story: Story) -> bool:
    keys, end = story.scenario_keys, story.end
    when = keys.get("shutdown", {}).get("when", "idle")
    if end is None or story.entrypoint != "serve":
        return story.has_finished_well
    if not keys.get("fault") and when != "load":
        return bool((story.stopped_when or "idle") == when)
    requests = story.recording.all(EventKind.REQUEST)
    was_busy = any(r.fields["stage"] == "stress" and r.time >= end.time for r in requests)
    return was_busy and (story.has_fault if keys.get("fault") else story.stopped_when == when)


def _completed(story: Story) -> dict[Check, bool]:
    """Of the checks that the case has."""
    recording = story.recording
    moments = {event.fields["when"] for event in recording.all(EventKind.GPU_MEMORY)}
    of_a_server = {Check.STARTUP: story.ready < math.inf, Check.LOAD: story.load_done < math.inf}
    return {
        **({} if story.was_stopped_starting else of_a_server),
        Check.SHUTDOWN: recording.first(EventKind.LEFTOVERS) is not None
        and (story.manifest["device"] == "cpu" or moments >= {"before", "after"}),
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
    has_left = len(tops) == len(story.manifest["nodes"]) and tops[-1].time < story.signalled
    if has_left and story.entrypoint != "script":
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
    if not story.is_stop_judged:
        checks[Check.SHUTDOWN] = Status.NOT_RUN
    if story.was_evicted or gpus.hardware_problems(story):
        checks |= {check: Status.ERROR for check in checks if checks[check] is Status.FAILED}
    return checks
