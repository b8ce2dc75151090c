"""The check for errors in a run's log, and for processes that died."""

import math
import re
import signal
from collections.abc import Iterator

from harness.analysis.checks import ray_cluster
from harness.analysis.checks.causes import AFTER_A_PEERS_DEATH, mark_consequences
from harness.analysis.checks.gpus import unreported_access
from harness.analysis.checks.known import known_finding
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.logs.detector import Exit
from harness.analysis.logs.findings import Finding, FindingForm
from harness.analysis.logs.rules import RuleRole
from harness.analysis.logs.timeline import Stage
from harness.core.compat.prefixes import Role
from harness.core.kinds import OF_A_KERNEL, Kind
from harness.core.recording.format import EventKind
from harness.core.text import shorten, signal_name

_CRASH_SIGNALS = {-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE, -signal.SIGABRT}
_ORDERLY_EXITS = {0, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, None}
_LONGEST_EXIT = 30.0  # seconds from a process's last error to its end
_SEEN_LATE = 1.0  # seconds by which another server's error can precede a death's report
_OF_A_DEATH = ("process-gone", "worker-died")
# torch ends a rank whose peer has gone with an uncaught C++ exception.
_ABORT = re.compile(r"terminate called|SIGABRT|Aborted|exit code: -6\b")


def crash_problems(run: RecordedRun) -> list[Problem]:
    """Finds errors in the log, deaths, frozen processes and faults that only the driver saw."""
    if not run.has_roles:
        return _crashes_of_a_server(run)
    problems = [problem for server in run.servers for problem in _crashes_of_a_server(server)]
    if run.manifest.get("share_gpu"):  # an Xid may then be any server's
        problems += unreported_access(run, problems)
    deaths = [p for p in problems if p.is_fatal and p.time < run.signalled and p.process]
    for problem in problems:
        own = run.around(problem.process)
        problem.is_consequence |= _needs_a_peer(problem, own) and any(
            run.around(death.process) is not own and death.time <= problem.time + _SEEN_LATE
            for death in deaths
        )
    return sorted(problems, key=lambda problem: problem.time)


def _needs_a_peer(problem: Problem, run: RecordedRun) -> bool:
    """Whether a server survived an error that the loss of another server brings about."""
    if problem.is_fatal or not problem.finding:
        return False
    return problem.kind is Kind.KV_TRANSFER or bool(run.server and run.server.is_router)


def _has_lost_a_peer(run: RecordedRun, time: float) -> bool:
    """Whether another server has had its fault. One that was started after that has lost none."""
    is_new = run.server is not None and run.server.is_restarted
    return run.peer_fault is not None and time >= run.peer_fault and not is_new


def _crashes_of_a_server(run: RecordedRun) -> list[Problem]:
    exits = [exit for exit in run.detector.exits if exit.time < run.clean_up]
    # An exit names the victim, and so replaces the lines about it, but only on its own node.
    killed = (e for e in exits if e.code == -signal.SIGKILL and e.time >= run.signalled)
    nodes_with_victims = {exit.process.node for exit in killed if not exit.process.daemon}
    problems = [
        p
        for p in _errors(run)
        if not (p.kind is Kind.FORCED_KILL and p.process and p.process.node in nodes_with_victims)
    ]
    known: list[Problem] = []  # kept apart, so that nothing else counts as their consequence
    for exit in exits:
        if death := _death(exit, run, problems):
            (known if known_finding(death, run) else problems).append(death)
    problems = [*_freezes(run), *(p for p in problems if not _is_provoked(p, run))]
    if not (run.server and run.manifest.get("share_gpu")):
        problems += unreported_access(run, problems)
    problems.sort(key=lambda problem: problem.time)
    ray_cluster.blame_daemons(problems, run)
    mark_consequences(problems, lambda p: p.time >= run.signalled and run.was_broken_before_stop)
    return problems + known


def has_crashed(run: RecordedRun) -> bool:
    """Whether vLLM had a fatal problem before it was asked to stop."""
    return any(
        problem.is_fatal and problem.time < server.signalled
        for server in run.servers
        for problem in _crashes_of_a_server(server)
    )


def remarks(run: RecordedRun) -> list[Problem]:
    """Returns the errors that fail nothing by themselves, which a verdict lists as notes."""
    said = []
    for own in run.servers:
        found = ((finding, _as_problem(finding)) for finding in own.detector.findings)
        said += [p for finding, p in found if _is_remark(finding, own) or _is_provoked(p, own)]
        said += _survived_crashes(own)
    return sorted(said, key=lambda problem: problem.time)


def _survived_crashes(run: RecordedRun) -> Iterator[Problem]:
    """Finds crashes of helpers, such as a compiler, and aborts after a planned fault or stop."""
    for exit in run.recording.all(EventKind.EXIT):
        if exit.fields["code"] in _CRASH_SIGNALS and exit.time < run.clean_up:
            process = run.roster.get(exit.fields["node"], exit.fields["pid"])
            who = run.roster.label(process)
            if not process.is_vital and process.titles:
                who += f" ({shorten(process.titles[-1], 80)})"
            crash = Problem(
                Kind.NATIVE_CRASH, exit.time, f"{who} {_how(exit.fields['code'])}", process
            )
            if not process.is_vital or _is_provoked(crash, run):
                yield crash


def _is_provoked(problem: Problem, run: RecordedRun) -> bool:
    """Whether the scenario's own fault or stop is bound to bring this error about."""
    if _has_lost_a_peer(run, problem.time) and _needs_a_peer(problem, run):
        return True
    if run.end is None or problem.time < run.signalled:
        return False
    if problem.process and problem.process.daemon and not problem.finding:
        return False  # Ray has to survive whatever happens to vLLM
    if not (run.has_fault or run.was_stopped_starting):
        # A signal to the group reaches the workers past their engine, which then misses them.
        stop = run.stop
        is_direct = stop is not None and stop.get("to") == "group" and stop["when"] != "failure"
        is_of_a_loss = problem.kind in (Kind.PEER_LOST, Kind.PROCESS_DIED)
        return is_direct and is_of_a_loss and problem.is_consequence
    if problem.kind is Kind.NATIVE_CRASH:
        words = problem.mentions()
        return _ABORT.search(words) is not None and "INTERNAL ASSERT FAILED" not in words
    if problem.kind is Kind.CUDA_ERROR and "driver shutting down" in problem.message:
        return True
    if problem.kind in (Kind.ILLEGAL_MEMORY_ACCESS, Kind.CUDA_ERROR):
        # Kernels work on the memory of the rank that was killed.
        return run.fault is not None and run.fault["signal"] == "SIGKILL" and not problem.is_machine
    return not (problem.is_machine or problem.kind in (*OF_A_KERNEL, Kind.HOST_OOM, Kind.GPU_OOM))


def _freezes(run: RecordedRun) -> Iterator[Problem]:
    """Finds processes that a signal has stopped. The log only shows the others waiting."""
    since: dict[tuple[int, int], float] = {}
    for event in run.recording.all(EventKind.FROZEN):
        key = (event.fields["node"], event.fields["pid"])
        if event.fields["is_frozen"] and event.time < min(run.signalled, run.clean_up):
            since[key] = event.time
        elif _precedes_trouble(event.time, run):
            since.pop(key, None)
    for key, time in since.items():
        if (process := run.roster.get(*key)).is_vital:
            message = f"{run.roster.label(process)} was frozen by a signal, and did not continue"
            yield Problem(Kind.HANG, time, message, process, is_fatal=True)


def _precedes_trouble(time: float, run: RecordedRun) -> bool:
    """Whether nothing had failed or been stopped yet. A process also thaws in order to die."""
    fatal = (finding.time for finding in run.detector.findings if finding.is_fatal)
    return time < min((run.signalled, *fatal))


def _errors(run: RecordedRun) -> Iterator[Problem]:
    return (_as_problem(found) for found in run.detector.findings if not _is_remark(found, run))


def _as_problem(finding: Finding) -> Problem:
    return (Problem.of_plain_error if finding.is_plain_error else Problem.of)(finding)


def _is_remark(finding: Finding, run: RecordedRun) -> bool:
    """Whether an error in the log is only a note.

    A run sees exits, requests and leftovers itself, and need not go by warnings about them.
    """
    if finding.is_plain_error:
        return not run.manifest["strict"]
    if finding.rule and finding.rule.name == "interrupted":  # a run knows whether anybody asked
        is_group = "ExceptionGroup" in finding.matched  # its members follow, and decide
        has_ended = finding.is_fatal or finding.is_uncaught
        return is_group or not has_ended or finding.time >= run.signalled
    if finding.is_excused:
        return True
    if finding.kind is Kind.FORCED_KILL and run.entrypoint == "script":
        return True
    if finding.form is FindingForm.LINE and finding.role is RuleRole.SYMPTOM:
        return True
    # Some releases report the engine that a finished script lets go as dead. Exit codes decide.
    if run.has_finished_well and finding.rule and finding.rule.name in _OF_A_DEATH:
        return finding.form is FindingForm.LINE and not _is_missed_at_work(finding, run)
    # vLLM logs the tracebacks of optional features as warnings, and goes on without them.
    is_of_a_bad_stop = finding.form is FindingForm.TRACEBACK or finding.kind is Kind.FORCED_KILL
    return finding.is_handled and not (is_of_a_bad_stop and finding.time >= run.signalled)


def _is_missed_at_work(finding: Finding, run: RecordedRun) -> bool:
    """Whether a script's engine lost a worker in the middle of its work.

    Exit codes do not show that: a worker exits with 0 on SIGTERM, and a script may catch what its
    engine then raises.
    """
    is_engines = finding.process.role is Role.ENGINE and not finding.process.is_top
    is_at_work = run.entrypoint == "script" and finding.moment.stage is not Stage.BATCH_DONE
    return bool(finding.blamed) and is_engines and is_at_work


def _death(exit: Exit, run: RecordedRun, errors: list[Problem]) -> Problem | None:
    """Returns the problem that a process's exit is, or None for an orderly exit."""
    was_asked = exit.time >= run.signalled and not exit.process.daemon
    if exit.process.daemon and ray_cluster.is_orderly(exit, run):
        return None
    may_give_up = _has_lost_a_peer(run, exit.time)
    if (was_asked or (may_give_up and _stops_as_a_whole(run))) and exit.code in _ORDERLY_EXITS:
        return None
    has_script = run.entrypoint == "script"
    if has_script and not exit.is_oom and _is_scripts_doing(exit, run):
        return None
    is_script = has_script and exit.process.is_top
    who = "the script" if is_script else run.roster.label(exit.process)
    if exit.is_oom:
        message = f"{who} was killed by the kernel's OOM killer"
        return Problem(Kind.HOST_OOM, exit.time, message, exit.process, is_fatal=True)
    if was_asked and exit.code == -signal.SIGKILL:
        message = f"{who} did not stop by itself, and got SIGKILL"
        return Problem(Kind.FORCED_KILL, exit.time, message, exit.process)

    kind = Kind.NATIVE_CRASH if exit.code in _CRASH_SIGNALS else Kind.PROCESS_DIED
    death = Problem(kind, exit.time, f"{who} {_how(exit.code)}", exit.process, is_fatal=True)
    if is_script and (last := run.last_lines.get(exit.process)):
        death.excerpt = [(last.number, shorten(last.text, 1000))]
    own = [e for e in errors if e.process is exit.process and e.time <= exit.time and e.line]
    # An uncaught exception explains an exit code, but only a fatal error explains a signal.
    is_signal = exit.code is not None and exit.code < 0
    uncaught = [e for e in own if not is_signal and e.finding and e.finding.ends_process]
    if explained := [e for e in own if e.is_fatal or e in uncaught]:
        explained[-1].is_fatal = True
        death.is_consequence = True
    elif own and not (is_signal or _has_survived(own[-1], exit, run)):
        death.last_error = own[-1]
    if kind is Kind.PROCESS_DIED:
        death.is_consequence |= _follows_a_cause(exit, run, errors)
        death.is_consequence |= _was_dismissed(exit, run, errors)
        death.is_consequence |= not own and ray_cluster.is_dismissed(exit, run)
        death.is_consequence |= _precedes_engines_error(exit, run, errors)
    return death


def _stops_as_a_whole(run: RecordedRun) -> bool:
    """Whether a server that has lost its peer ends by itself, rather than losing a process.

    A router may not, since it is there to outlast the servers.
    """
    return not (run.was_running_at(run.signalled) or (run.server and run.server.is_router))


def _has_survived(error: Problem, exit: Exit, run: RecordedRun) -> bool:
    """Whether the process went on after the error, which then does not explain its exit."""
    stages = (run.listening, run.ready, run.load_done, run.signalled)
    has_gone_on = any(error.time < time < exit.time for time in stages)
    return has_gone_on or exit.time - error.time > _LONGEST_EXIT


def _follows_a_cause(exit: Exit, run: RecordedRun, errors: list[Problem]) -> bool:
    """Whether a fatal error came before the exit and explains it.

    An exit can be seen after vLLM has missed the rank, and after what that did to its peers.
    """
    rank, is_missed = run.roster.rank(exit.process), False
    for error in sorted((e for e in errors if e.time <= exit.time), key=lambda e: e.time):
        is_knock_on = error.is_consequence or (is_missed and error.kind in AFTER_A_PEERS_DEATH)
        if error.is_fatal and not is_knock_on:
            return True
        if rank is not None and error.finding and error.finding.blamed:
            is_missed |= run.roster.blamed_rank(error.finding) == rank
    return False


def _was_dismissed(exit: Exit, run: RecordedRun, errors: list[Problem]) -> bool:
    """Whether vLLM stopped this rank after it had lost another, whose exit may be seen later."""
    earlier = (e.finding for e in errors if e.finding and e.is_fatal and e.time <= exit.time)
    missed = {run.roster.blamed_rank(found) for found in earlier if found.blamed} - {None}
    is_another = bool(missed) and run.roster.rank(exit.process) not in missed
    return is_another and exit.code in _ORDERLY_EXITS


def _precedes_engines_error(exit: Exit, run: RecordedRun, errors: list[Problem]) -> bool:
    """Whether an engine that failed to start stopped this worker before it logged why."""
    if exit.process.role is not Role.WORKER or exit.code not in _ORDERLY_EXITS:
        return False
    own = (e for e in errors if e.is_fatal and not (e.is_consequence or e.is_relayed))
    of_engines = (e for e in own if e.process and e.process.role is Role.ENGINE)
    return run.ready == math.inf and any(e.time >= exit.time for e in of_engines)


def _is_scripts_doing(exit: Exit, run: RecordedRun) -> bool:
    """Whether the script brought the exit about.

    A script ends its engines whenever it likes, and by default vLLM then kills them.
    """
    if exit.process.is_top:
        return exit.code == 0
    # What vLLM did not kill itself, it misses. That an engine has gone says nothing of a worker.
    is_worker = exit.process.role is Role.WORKER
    is_missed = any(
        found.kind is Kind.PEER_LOST
        and found.role is RuleRole.CONSEQUENCE
        and not (is_worker and found.rule and found.rule.name == "process-gone")
        for found in run.detector.findings
    )
    return exit.code in _ORDERLY_EXITS or (exit.code == -signal.SIGKILL and not is_missed)


def _how(code: int | None) -> str:
    if code is None:
        return "exited"
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal_name(-code)}"
