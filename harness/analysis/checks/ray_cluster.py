"""The checks of a Ray cluster that the harness started: its daemons, and where the ranks lay."""

import math
import signal
from collections.abc import Iterator

from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.logs.detector import Exit
from harness.core.compat import ray
from harness.core.kinds import Kind
from harness.core.recording.format import EventKind
from harness.core.text import counted

# What `ray start` does to a daemon that is slow to stop, and how it then ends itself.
_OF_A_STOP = (0, 1, None, -signal.SIGTERM, -signal.SIGKILL, signal.SIGTERM, 128 + signal.SIGTERM)
_AFTER_A_DAEMON = (Kind.PROCESS_DIED, Kind.PEER_LOST, Kind.FORCED_KILL)
_ONE_LOOK = 0.05  # seconds
_SEEN_LATE = 1.0  # seconds; a worker can be gone before the raylet whose socket it has lost


def has_cluster(run: RecordedRun) -> bool:
    return any("ray" in node for node in run.manifest.get("nodes", ()))


def stop_of(run: RecordedRun, node: int) -> float:
    """The time at which a node's Ray was asked to stop, which is infinite if it never was."""
    stops = run.recording.all(EventKind.RAY_STOP)
    return next((stop.time for stop in stops if stop.fields["node"] == node), math.inf)


def is_orderly(exit: Exit, run: RecordedRun) -> bool:
    """Whether a daemon's exit was asked for. The signal to vLLM asks nothing of Ray."""
    was_asked = exit.time >= stop_of(run, exit.process.node)
    return was_asked and exit.code in _OF_A_STOP and not exit.is_oom


def is_dismissed(exit: Exit, run: RecordedRun) -> bool:
    """Whether vLLM had Ray end this actor for another's death, which a busy node reports later."""
    is_actor = exit.process.parent and exit.process.parent.daemon and not exit.process.daemon
    if exit.code != 1 or not is_actor or exit.time >= run.signalled:
        return False
    others = (e for e in run.detector.exits if e.process.holds_rank and e.code != 1)
    return any(0 <= e.time - exit.time <= _SEEN_LATE for e in others)


def blame_daemons(problems: list[Problem], run: RecordedRun) -> None:
    """Marks the deaths that follow from a daemon's, with which Ray ends a node or the cluster."""
    if not (first := _first_to_die(run)):
        return
    for problem in problems:
        if problem.process is first.process and problem.time == first.time:
            problem.is_consequence = False  # nothing that happens to vLLM should end a daemon
        elif problem.kind in _AFTER_A_DAEMON and problem.time >= first.time - _SEEN_LATE:
            problem.is_consequence = True


def _first_to_die(run: RecordedRun) -> Exit | None:
    exits = (e for e in run.detector.exits if e.process.daemon and e.time < run.clean_up)
    deaths = [exit for exit in exits if not is_orderly(exit, run)]
    # `ray start` exits with 1 once it has missed a daemon.
    deaths = [e for e in deaths if (e.process.daemon, e.code) != (ray.START, 1)] or deaths
    # Those of one moment come in any order.
    first = [exit for exit in deaths if exit.time <= deaths[0].time + _ONE_LOOK]
    if len(first) > 1:
        said = ((line.node, ray.MISSED.search(line.text)) for line in run.recording.lines())
        missed = {(node, found[1].replace("_", "-")) for node, found in said if found}
        first = [e for e in first if (e.process.node, e.process.daemon) in missed] or first
    # A daemon depends on those that started before it.
    return min(first, key=lambda exit: run.roster.processes.index(exit.process), default=None)


def placement_problems(run: RecordedRun) -> Iterator[Problem]:
    """Checks that each node ran an equal share of neighbouring ranks. Ray places them, not we."""
    if run.ready == math.inf or not has_cluster(run):
        return
    count, holders = len(run.manifest["nodes"]), run.roster.holders
    each = run.topology.world_size // count
    if len(holders) != run.topology.world_size:
        return  # the check of the ranks says so
    for node in range(count):
        own = [run.roster.rank(process) for process in holders if process.node == node]
        ranks = sorted(rank for rank in own if rank is not None)
        if len(own) != each:
            found = f"{len(own)} ran on node {node}"
        elif len({rank // each for rank in ranks}) > 1:
            found = f"node {node} had ranks {ranks}, which are not neighbours"
        else:
            continue
        needed = f"{counted(each, 'rank')} on each of {count} nodes"
        yield Problem(Kind.WRONG_TOPOLOGY, run.ready, f"the scenario needs {needed}, but {found}")
        return
