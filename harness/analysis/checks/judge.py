"""The judge, which computes the verdict as a pure function of a recording.

A pass needs evidence that each stage was completed, and the recording's closing event.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from harness.analysis.checks import (
    accuracy,
    answers,
    crashes,
    gpus,
    idle,
    known,
    leaks,
    nonsense,
    offloading,
    outputs,
    pooling,
    ray_cluster,
    requests,
    role_faults,
    running_server,
    shutdown,
    speed,
    startup,
    steps,
    transfers,
    under_load,
)
from harness.analysis.checks.causes import independent_causes
from harness.analysis.checks.conclusion import conclude
from harness.analysis.checks.preflight import with_preflight
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun, asks_for_reference
from harness.analysis.checks.stacks import add_hang, compile_notes
from harness.analysis.checks.starvation import blame_starvation
from harness.analysis.logs.rules import RuleBook
from harness.core.kinds import Kind
from harness.core.logprobs import has_nan, steps_of
from harness.core.recording.format import (
    COMBINED_LOG,
    FIRST_TRY,
    REFERENCE,
    RESTART,
    Event,
    EventKind,
)
from harness.core.recording.reader import Recording
from harness.core.verdict import Check, KnownFinding, Outcome, Status, Verdict, machine_verdict
from harness.scenario.mix import controls_of

BY_TIME = None  # startup, load or shutdown, whichever was under way at the problem's time

# Every check, and the status of the verdict that its problems count towards. To add one, write a
# function from a RecordedRun to its Problems and list it here. Problems that have the same time
# keep the order of this table, which can decide the root cause.
CHECKS: dict[Callable[[RecordedRun], Iterable[Problem]], Check | None] = {
    crashes.crash_problems: BY_TIME,  # an illegal memory access also fails its own status
    startup.timeout_problems: BY_TIME,
    startup.topology_problems: Check.STARTUP,
    running_server.server_problems: Check.LOAD,
    ray_cluster.placement_problems: Check.STARTUP,
    requests.request_problems: BY_TIME,
    requests.pattern_problems: BY_TIME,
    answers.answer_problems: BY_TIME,
    requests.control_problems: BY_TIME,
    requests.counter_problems: BY_TIME,
    requests.server_error_problems: BY_TIME,
    requests.strict_problems: BY_TIME,
    steps.step_problems: Check.LOAD,
    transfers.transfer_problems: Check.LOAD,
    transfers.block_problems: BY_TIME,
    role_faults.recovery_problems: BY_TIME,
    role_faults.changed_output_problems: Check.LOAD,
    offloading.offloading_problems: Check.LOAD,
    leaks.leak_problems: Check.LOAD,
    idle.idle_problems: Check.LOAD,
    speed.limit_problems: BY_TIME,
    outputs.logprob_problems: BY_TIME,
    nonsense.nonsense_problems: BY_TIME,
    outputs.reference_problems: BY_TIME,
    under_load.under_load_problems: BY_TIME,
    pooling.answer_problems: BY_TIME,
    pooling.output_problems: BY_TIME,
    accuracy.score_problems: Check.LOAD,
    shutdown.leftover_problems: BY_TIME,
}


def judge(recording: Recording, rules: RuleBook) -> Verdict:
    """Returns a case's verdict, from its own launch and the further launches recorded in it.

    Those are its restart, its reference, a preflight and reruns after a GPU fault.
    """
    reference = recording.part(REFERENCE)
    of_reference = _judge_launch(reference, rules) if reference else missing(REFERENCE)
    is_sound = is_sound_reference(of_reference)
    verdict = _judge_launch(recording, rules, reference if is_sound else None)
    gpus.add_reruns(verdict, recording, lambda rerun: _judge_launch(rerun, rules))
    verdict = with_preflight(verdict, recording)
    if recording.part(FIRST_TRY):
        verdict.evidence_notes.append(
            f"A first launch beside other cases ended with a file in /dev/shm: see {FIRST_TRY}/"
        )
    owed = missing_parts(recording, verdict)
    if RESTART in owed:
        restart = recording.part(RESTART)
        second = _judge_launch(restart, rules) if restart else missing(RESTART)
        verdict = with_restart(verdict, second)
    if REFERENCE in owed and not (is_sound or verdict.is_unexpected_failure):
        return with_failed_reference(verdict, of_reference)
    return verdict


def parts_owed(recording: Recording, rules: RuleBook) -> list[str]:
    """Names the restart and the reference, as far as the case still has to launch them."""
    return missing_parts(recording, _judge_launch(recording, rules))


def is_healthy_so_far(recording: Recording, rules: RuleBook, now: float) -> bool:
    """Whether a server that is still up would pass, if its load were to end now."""
    recording.events.append(Event(now, EventKind.LOAD_DONE, {}))
    run = RecordedRun(recording, rules)
    return not (_run_checks(run) or gpus.hardware_problems(run))


def _judge_launch(
    recording: Recording, rules: RuleBook, reference: Recording | None = None
) -> Verdict:
    """Returns the verdict of a single launch of vLLM."""
    stand_ins = recording.manifest["stand_ins"]
    if skipped := recording.first(EventKind.SKIPPED):
        return Verdict(
            outcome=Outcome.SKIPPED, reason=skipped.fields["reason"], stand_ins=stand_ins
        )

    if "url" in recording.manifest:
        run: RecordedRun = running_server.RunningServerRun(recording, rules)
    else:
        run = RecordedRun(recording, rules, reference)
    problems, known_findings = _set_aside_known_findings(_run_checks(run), run)
    unproven = [p for p in problems if p.kind is Kind.UNPROVEN or p.is_unchecked]
    problems = [problem for problem in problems if problem not in unproven]
    remarks = crashes.remarks(run)
    causes = _faults(run, has_problems=bool(problems or unproven))
    # When a cluster ends a job, vLLM can feel it before we do: no error then counts as its own.
    if not run.was_evicted:
        causes += blame_starvation(independent_causes(problems, remarks), run)
    if hardware := gpus.hardware_problems(run):  # then nothing that vLLM did can be trusted
        causes, problems = hardware, hardware + problems
    expected = known.applicable_known_failures(run)
    # A failure that did show is the verdict, unless it is a known one, which would be green.
    if not causes or known.explain_all(causes, problems, expected, run):
        causes = unproven + causes
    verdict = conclude(run, causes, problems, remarks)
    verdict.checks = _statuses(run, problems, is_error=verdict.outcome is Outcome.ERROR)
    for problem in unproven:
        check = run.check_of(problem)
        is_its_alone = problem.is_unchecked and check not in map(run.check_of, problems)
        if verdict.checks[check] is Status.PASSED or is_its_alone:
            verdict.checks[check] = Status.ERROR
    verdict.evidence_notes += [problem.message for problem in unproven if problem not in causes]
    verdict.known_findings, verdict.stand_ins = known_findings, stand_ins
    verdict.load = list(speed.load_figures(run).values())
    steps.add_steps(verdict, run)
    verdict.under_load = under_load.under_load_figures(run)
    verdict.evidence_notes += under_load.under_load_notes(run)
    verdict.memory = leaks.memory_figures(run)
    verdict.evidence_notes += leaks.growth_notes(run) + idle.idle_notes(run)
    verdict.outputs = pooling.figures(run) if run.pooling_api else outputs.output_figures(run)
    verdict.scores = [scored.score for scored in accuracy.scores_in(run)]
    verdict.evidence_notes += accuracy.score_notes(run)
    verdict.ending = shutdown.ending_figures(run)
    verdict.vllm_version = run.version or None
    verdict.evidence_notes += shutdown.leak_notes(run, causes) + requests.load_notes(run)
    verdict.evidence_notes += compile_notes(run) + requests.further_load_notes(run)
    verdict.evidence_notes += pooling.notes(run)
    verdict.transfers = transfers.transfer_figures(run)
    verdict.evidence_notes += transfers.transfer_notes(run) + role_faults.recovery_notes(run)
    verdict.evidence_notes += offloading.offloading_notes(run)
    add_hang(verdict, run)
    gpus.add_own_kernel(verdict, run)
    for server in run.servers:
        gpus.add_gpus(verdict, server)
    verdict.evidence_notes = list(dict.fromkeys(verdict.evidence_notes))

    if verdict.has_run and expected:
        verdict.unexpected_pass = not causes
        explained = known.explain_all(causes, problems, expected, run)
        verdict.reason = explained if causes else expected[0].explanation
        verdict.expected = bool(explained)
        verdict.evidence_notes += (
            unchecked_notes(run) if explained else known.uncovered_notes(causes, expected, run)
        )
    if verdict.is_unexpected_failure and not unproven:
        verdict.shutdown_failures = known.shutdown_failures(causes, problems, run)
    if isinstance(run, running_server.RunningServerRun):
        running_server.add_not_run(verdict, run)
    return verdict


def _run_checks(run: RecordedRun) -> list[Problem]:
    """Returns the problems that all checks find, in the order in which they happened."""
    problems = []
    for find_problems, counts_towards in CHECKS.items():
        for problem in find_problems(run):
            problem.check = problem.check or counts_towards
            problems.append(problem)
    return sorted(problems, key=lambda problem: problem.time)


def _set_aside_known_findings(
    problems: list[Problem], run: RecordedRun
) -> tuple[list[Problem], list[KnownFinding]]:
    """Separates vLLM's known shutdown flaws from the problems. Under --strict they stay."""
    found = {problem: known.known_finding(problem, run) for problem in problems}
    by_name = {finding.name: finding for finding in found.values() if finding}
    kept = [problem for problem in problems if run.manifest["strict"] or not found[problem]]
    return kept, list(by_name.values())


def _faults(run: RecordedRun, has_problems: bool) -> list[Problem]:
    """Returns what went wrong with the run itself, such as an interruption or a cut recording."""
    recording = run.recording
    faults = [(Kind.INTERRUPTED, e.fields["reason"]) for e in recording.all(EventKind.INTERRUPTED)]
    faults += [
        (Kind.BAD_CONFIG if e.fields.get("refused") else Kind.MACHINE, e.fields["message"])
        for e in recording.all(EventKind.MACHINE_ERROR)
    ]
    if not recording.first(EventKind.CLOSED):
        faults.append((Kind.INTERRUPTED, "the recording breaks off"))
    is_whole = all(_completed(run).values()) and _ended_as_planned(run)
    if not run.is_launch:
        is_whole = run.load_done < math.inf and recording.first(EventKind.COUNTERS) is not None
    if not (faults or has_problems or is_whole):
        faults.append((Kind.MACHINE, "the run ended early, and the recording does not show why"))
    return [
        Problem(kind, math.inf, message, is_machine=True) for kind, message in dict.fromkeys(faults)
    ]


def _ended_as_planned(run: RecordedRun) -> bool:
    """Whether the stop or the fault came at the moment that the scenario asks for."""
    keys, end = run.scenario_keys, run.end
    when = keys.get("shutdown", {}).get("when", "idle")
    if end is None or run.entrypoint != "serve":
        return run.has_finished_well
    if not keys.get("fault") and when != "load":
        return bool((run.stopped_when or "idle") == when)
    sent = run.recording.all(EventKind.REQUEST)
    was_busy = any(r.fields["stage"] == "stress" and r.time >= end.time for r in sent)
    return was_busy and (run.has_fault if keys.get("fault") else run.stopped_when == when)


def _completed(run: RecordedRun) -> dict[Check, bool]:
    """Says for each stage that the case has whether the recording shows it to its end."""
    recording = run.recording
    moments = {event.fields["when"] for event in recording.all(EventKind.GPU_MEMORY)}
    of_a_server = {Check.STARTUP: run.ready < math.inf, Check.LOAD: run.load_done < math.inf}
    return {
        **({} if run.was_stopped_starting else of_a_server),
        Check.SHUTDOWN: recording.first(EventKind.LEFTOVERS) is not None
        and (run.manifest["device"] == "cpu" or moments >= {"before", "after"}),
    }


def _statuses(run: RecordedRun, problems: list[Problem], is_error: bool) -> dict[Check, Status]:
    """Returns the verdict's four statuses: startup, load, shutdown and illegal memory access."""
    if isinstance(run, running_server.RunningServerRun):
        return running_server.statuses(run, problems, is_error)
    checks = dict.fromkeys(Check, Status.NOT_RUN)
    if not run.recording.first(EventKind.SPAWNED):
        return checks
    completed = _completed(run)
    unfinished = next((check for check, is_done in completed.items() if not is_done), None)
    checks |= {check: Status.PASSED for check, is_done in completed.items() if is_done}
    if unfinished:
        checks[unfinished] = Status.ERROR if is_error else Status.FAILED
    tops = [exit for exit in run.detector.exits if exit.process.is_top]
    started = run.recording.all(EventKind.SPAWNED)
    has_left = len(tops) == len(started) and tops[-1].time < run.signalled
    if has_left and run.entrypoint != "script":
        checks[Check.SHUTDOWN] = Status.NOT_RUN  # there was no server left to stop
    if completed[Check.SHUTDOWN]:
        checks[Check.ILLEGAL_MEMORY_ACCESS] = Status.PASSED

    for problem in problems:
        check = run.check_of(problem)
        if problem.kind is Kind.ILLEGAL_MEMORY_ACCESS:
            checks[Check.ILLEGAL_MEMORY_ACCESS] = Status.FAILED
            if check is not Check.SHUTDOWN:
                continue
        if checks[check] is not Status.ERROR:
            checks[check] = Status.ERROR if problem.is_machine else Status.FAILED
    if not run.is_stop_judged:
        checks[Check.SHUTDOWN] = Status.NOT_RUN
    if run.was_evicted or gpus.hardware_problems(run):
        checks |= {check: Status.ERROR for check in checks if checks[check] is Status.FAILED}
    return checks


def missing_parts(recording: Recording, verdict: Verdict) -> list[str]:
    """Names the further launches that the verdict needs.

    A case that is red already needs no more GPU time. A known failure is not red.
    """
    has_worked = verdict.outcome is Outcome.PASSED or (
        verdict.expected and recording.first(EventKind.LOAD_DONE) is not None
    )
    scenario = recording.manifest["scenario"]
    is_asked = {
        RESTART: scenario.get("shutdown", {}).get("restart"),
        REFERENCE: asks_for_reference(recording.manifest, "outputs", "accuracy"),
    }
    return [name for name in is_asked if is_asked[name] and has_worked]


def is_sound_reference(verdict: Verdict) -> bool:
    """Whether a reference's outputs can be trusted, for which its shutdown does not matter."""
    needed = (Check.STARTUP, Check.LOAD, Check.ILLEGAL_MEMORY_ACCESS)
    return verdict.has_run and all(verdict.checks[check] is Status.PASSED for check in needed)


def with_restart(first: Verdict, second: Verdict) -> Verdict:
    """Combines the verdict of the first launch with that of its restart."""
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
    """Makes the case an error: nothing could be compared, through no fault of its own vLLM."""
    checks = own.checks | {Check.LOAD: Status.ERROR}
    verdict = _from_part(reference, REFERENCE, own)
    verdict.shutdown_failures = []  # an entry for them would excuse the vLLM under test
    return replace(verdict, outcome=Outcome.ERROR, expected=False, reason=None, checks=checks)


def missing(name: str) -> Verdict:
    return machine_verdict(f"the {name} never ran")


def _from_part(part: Verdict, name: str, own: Verdict) -> Verdict:
    """Makes the verdict of a restart or a reference the case's, with the case's own figures."""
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
        steps=own.steps,
        memory=own.memory,
        outputs=own.outputs,
        under_load=own.under_load,
        scores=own.scores,
        ending=own.ending,
        transfers=own.transfers,
        known_findings=own.known_findings,
        stand_ins=own.stand_ins,
        vllm_version=own.vllm_version,
    )


def unchecked_notes(run: RecordedRun) -> list[str]:
    """Says what a known failure kept from being checked, since its case is green all the same."""
    unchecked = list(_unchecked(run))
    return [f"Never checked, after the known failure: {'; '.join(unchecked)}"] if unchecked else []


def _unchecked(run: RecordedRun) -> Iterator[str]:
    recording, keys = run.recording, run.scenario_keys
    if run.was_stopped_starting:
        return  # it was to get no load
    is_done = recording.first(EventKind.LOAD_DONE) is not None
    done = {event.fields["pattern"] for event in recording.all(EventKind.PATTERN_DONE)}
    if run.entrypoint == "script" and not is_done:
        yield "the rest of the script"
    if left := [index for index in range(len(run.loads)) if index not in done]:
        which = "the load" if len(run.loads) == 1 else f"the load from pattern {left[0] + 1} on"
        yield f"the rest of {which}" if run.requests_by_pattern[left[0]] else which
    yield from steps.unchecked(run)
    if run.has_roles and not is_done:
        yield "the transfers of the load"
    yield from leaks.unchecked(run)
    yield from offloading.unchecked(run)
    if run.pooling_api:
        if keys.get("outputs") and not pooling.values_in(recording):
            yield "the outputs"
    elif output_keys := keys.get("outputs"):
        due = len(output_keys["prompts"]) * run.topology.dp
        given = outputs.answers_in(recording)
        sound = sum(bool(steps_of(a)) and not has_nan(a) for a in given)
        if sound < due:
            yield f"{due - sound} of {due} outputs"
        if output_keys.get("reference") and not (is_done and sound):
            yield "the comparison with the reference"
        if output_keys.get("under_load") == "fail" and not is_done:
            yield "outputs under load"
    yield from accuracy.unchecked(run)
    failed = {r.fields["stage"] for r in recording.all(EventKind.REQUEST) if r.fields["error"]}
    if controls_of(run.loads) and ("control" in failed or not is_done):
        yield "the effect of adapters and pictures"
    has_drafts = run.manifest.get("model", {}).get("must_accept_drafts")
    if has_drafts and ("speculation" in failed or not is_done):
        yield "speculation"
    shutdown_keys = keys.get("shutdown", {})
    if keys.get("fault") and not run.has_fault:
        yield "the fault"
    elif run.entrypoint == "serve" and (not is_done or run.was_broken_before_stop):
        yield "the stop of a healthy server"
    elif shutdown_keys.get("when") == "load" and run.end and run.stopped_when != "load":
        yield "the stop under load"
    if shutdown_keys.get("restart") and not is_done:
        yield f"the {RESTART}"
