"""A timeout while other programs kept the case from its cores is the machine's error."""

from collections.abc import Callable
from typing import NamedTuple

from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.checks.shutdown import ended_early
from harness.analysis.checks.stacks import only_waiting
from harness.core.compat.timeouts import COORDINATOR_TIMED_OUT, DEFAULT_WORKER_GRACE, TIMED_OUT
from harness.core.kinds import OF_A_HANG, Kind
from harness.core.recording.format import CpuWaitFields, Event, EventKind

_STARVED = 0.5  # of the time for the wait, and of the cores for the others' use
# On an idle host, importing vLLM already takes the DP coordinator much of its 30 s.
_STARVED_COORDINATOR = 0.15
_INNER_TIMEOUT = 30.0  # seconds; vLLM's shortest at startup
_LAST_PART = 0.1


class _Sample(NamedTuple):
    """One interval of a node's CPU use."""

    end: float
    seconds: float
    waited: float  # by the thread that waited longest
    busy: float  # seconds of all the cores together
    own: float


def blame_starvation(causes: list[Problem], run: RecordedRun) -> list[Problem]:
    """Makes timeouts under CPU starvation the machine's errors, and lists them last.

    Whatever else failed stays vLLM's, and so comes first.
    """
    starved = []
    for cause in (cause for cause in causes if _is_timeout(cause) or ended_early(cause, run)):
        if figures := _starvation(cause, run):
            cause.message = f"other programs starved the case: {figures}. Then {cause.message}"
            cause.kind, cause.is_machine = Kind.MACHINE, True
            starved.append(cause)
    starved += [cause for cause in causes if cause.last_error in starved]
    return [cause for cause in causes if cause not in starved] + starved


def _is_timeout(problem: Problem) -> bool:
    if problem.kind is Kind.PYTHON_EXCEPTION:
        return TIMED_OUT.match(problem.message) is not None
    return problem.kind in (*OF_A_HANG, Kind.FORCED_KILL) and not problem.is_machine


def _starvation(timeout: Problem, run: RecordedRun) -> str | None:
    """Describes how other programs took the CPUs before a timeout, or returns None."""
    reports = run.recording.all(EventKind.CPU_WAIT)
    if not reports or _has_frozen_process(run, timeout.time):
        return None
    began, end = _span(timeout, run)
    waiting = only_waiting(run)
    least = _STARVED_COORDINATOR if COORDINATOR_TIMED_OUT in timeout.message else _STARVED

    def counts(node: int, pid: int) -> bool:
        if timeout.kind is Kind.FORCED_KILL and not timeout.finding:  # only it was too slow
            return any(one is timeout.process for one in run.roster.get(node, pid).lineage())
        return (node, pid) not in waiting

    by_node = {report.fields["node"]: _samples(report, counts) for report in reports}
    hosts = [node.get("host") for node in run.manifest["nodes"]]
    for node, cores in ((report.fields["node"], report.fields["cores"]) for report in reports):
        start = max([began, *(first.end - first.seconds for first in by_node[node][:1])])
        within = [s for s in by_node[node] if start <= s.end - s.seconds and s.end <= end]
        if sum(sample.seconds for sample in within) < (end - start) / 2 or not within:
            continue
        # One that was slow to start and then fell asleep hangs all the same. But vLLM may end
        # its processes before it reports a timeout of its own.
        last_part = (1 if timeout.finding else _LAST_PART) * (end - start)
        last = [s for s in within if s.end >= within[-1].end - last_part]
        own = [s for other in by_node if hosts[other] == hosts[node] for s in by_node[other]]
        waited, taken = _shares(within, own, cores)
        if min(waited, taken, *_shares(last, own, cores)) >= least:
            where = f" on node {node}" if len(hosts) > 1 else ""
            return (
                f"it waited for a CPU{where} for {waited:.0%} of {end - start:.0f} s, "
                f"while they used {taken * cores:.1f} of its {cores} cores"
            )
    return None


def _has_frozen_process(run: RecordedRun, time: float) -> bool:
    events = (e for e in run.recording.all(EventKind.FROZEN) if e.time <= time)
    return any(
        {(e.fields["node"], e.fields["pid"]): e.fields["is_frozen"] for e in events}.values()
    )


def _span(timeout: Problem, run: RecordedRun) -> tuple[float, float]:
    """Returns when the timeout's clock started and when it ran out."""
    ours = [e for e in run.recording.all(EventKind.GAVE_UP) if e.time <= timeout.time]
    if timeout.kind is Kind.FORCED_KILL:
        end, seconds = timeout.time, float(DEFAULT_WORKER_GRACE)
    elif exits := ended_early(timeout, run):
        end, seconds = exits[0].time, exits[0].time - run.signalled
    elif ours and not timeout.finding:
        end, seconds = ours[-1].time, ours[-1].fields["seconds"]
    else:
        end, seconds = timeout.time, _INNER_TIMEOUT
    return end - seconds, end


def _shares(samples: list[_Sample], own: list[_Sample], cores: int) -> tuple[float, float]:
    """Returns the share of the time that the case waited, and of the cores that others used."""
    start, end = samples[0].end - samples[0].seconds, samples[-1].end
    overlaps = (min(s.end, end) - max(s.end - s.seconds, start) for s in own)
    used = sum(s.own * max(part, 0) / s.seconds for s, part in zip(own, overlaps, strict=True))
    waited, busy = sum(s.waited for s in samples), sum(s.busy for s in samples)
    return min(waited / (end - start), 1), min((busy - used) / (end - start) / cores, 1)


def _samples(report: Event[CpuWaitFields], counts: Callable[[int, int], bool]) -> list[_Sample]:
    samples = []
    for one in report.fields["samples"]:
        waits = (
            wait for pid, wait in one["waited"].items() if counts(report.fields["node"], int(pid))
        )
        end, waited = report.time - one["age"], max(waits, default=0)
        samples.append(_Sample(end, one["seconds"], waited, one["busy"], one["own"]))
    return samples
