"""Errors in the log and deaths of processes, and which of them only follow from another."""

import signal
from collections.abc import Iterator

from harness.judge.story import Problem, Story
from harness.kinds import Kind
from harness.logs.detector import Exit

_CRASH_SIGNALS = {-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE, -signal.SIGABRT}
_ORDERLY_EXITS = {0, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, None}
_AFTER_ANY_CRASH = {Kind.NCCL_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.FORCED_KILL, Kind.HANG}


def crashes(story: Story) -> list[Problem]:
    exits = [exit for exit in story.detector.exits if exit.time < story.clean_up]
    # An exit names the victim, and so replaces the lines about it, but only on its own node.
    killed = (e for e in exits if e.code == -signal.SIGKILL and e.time >= story.signalled)
    nodes_with_victims = {exit.process.node for exit in killed}
    problems = [
        p
        for p in _errors(story)
        if not (p.kind is Kind.FORCED_KILL and p.process and p.process.node in nodes_with_victims)
    ]
    for exit in exits:
        if death := _death(exit, story, problems):
            problems.append(death)
    problems.sort(key=lambda problem: problem.time)

    crashed: list[Problem] = []
    for problem in problems:
        problem.is_consequence = problem.is_consequence or _follows(problem, crashed, story)
        if problem.is_fatal:
            crashed.append(problem)
    return problems


def _errors(story: Story) -> Iterator[Problem]:
    for finding in story.detector.findings:
        # vLLM logs the tracebacks of optional features as warnings, and goes on without them.
        if finding.is_handled and finding.time < story.signalled:
            continue
        yield Problem(
            finding.kind,
            finding.time,
            finding.message,
            finding.process,
            finding.line,
            finding.excerpt,
            finding.function,
            is_consequence=finding.is_consequence,
            is_fatal=finding.is_fatal,
            is_machine=bool(finding.rule and finding.rule.machine),
        )


def _death(exit: Exit, story: Story, errors: list[Problem]) -> Problem | None:
    was_asked = exit.time >= story.signalled
    if was_asked and exit.code in _ORDERLY_EXITS:
        return None
    who = story.roster.label(exit.process)
    if was_asked and exit.code == -signal.SIGKILL:
        message = f"{who} did not stop by itself, and got SIGKILL"
        return Problem(Kind.FORCED_KILL, exit.time, message, exit.process)

    kind = Kind.NATIVE_CRASH if exit.code in _CRASH_SIGNALS else Kind.PROCESS_DIED
    death = Problem(kind, exit.time, f"{who} {_how(exit.code)}", exit.process, is_fatal=True)
    own = [e for e in errors if e.process is exit.process and e.time <= exit.time and e.line]
    # A traceback explains an exit code, but only a fatal error explains a signal.
    is_signal = exit.code is not None and exit.code < 0
    if last_words := [e for e in own if not is_signal or e.is_fatal]:
        last_words[-1].is_fatal = True
        death.is_consequence = True
    if kind is Kind.PROCESS_DIED:
        death.is_consequence |= any(
            e.is_fatal and not e.is_consequence and e.time <= exit.time for e in errors
        )
    return death


def _follows(problem: Problem, crashed: list[Problem], story: Story) -> bool:
    """Only what a crash or a hang is known to bring about. Anything else is news."""
    if problem.kind is Kind.ILLEGAL_MEMORY_ACCESS:
        return False
    is_teardown = problem.time >= story.signalled and story.was_broken_before_stop
    if not (is_teardown or any(not earlier.is_consequence for earlier in crashed)):
        return False
    if any(earlier.process is problem.process for earlier in crashed):
        return True
    if problem.kind is Kind.PYTHON_EXCEPTION:
        is_bystander = not (problem.process and problem.process.holds_rank)
        return is_bystander or problem.message.startswith(("KeyboardInterrupt", "SystemExit"))
    return problem.kind in _AFTER_ANY_CRASH or (is_teardown and problem.kind is Kind.PROCESS_DIED)


def _how(code: int | None) -> str:
    if code is None:
        return "exited"
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
