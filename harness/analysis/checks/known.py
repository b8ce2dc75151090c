"""What is known already: vLLM's own shutdown flaws, and a scenario's `known_failure`."""

import math
import re
import signal
from collections.abc import Callable, Sequence
from functools import cache
from importlib import resources
from typing import Any

from ruamel.yaml import YAML

from harness.analysis.checks.problem import Problem
from harness.analysis.checks.ray_cluster import has_cluster
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.logs.roster import Process
from harness.core.compat.prefixes import Role
from harness.core.compat.timeouts import worker_grace
from harness.core.compat.versions import in_range
from harness.core.kinds import Kind
from harness.core.recording.format import EventKind
from harness.core.verdict import Check, KnownFinding, ShutdownFailure
from harness.scenario.sections import KnownFailure, Pattern, VersionRange
from harness.scenario.values import Section

# A `known_failure` whose message starts with ^ and this applies only to a failure of the stop.
DURING_SHUTDOWN = "during shutdown: "

_OF_AN_EXIT = (Kind.PROCESS_DIED, Kind.FORCED_KILL, Kind.NATIVE_CRASH, Kind.HOST_OOM)
_KILLS_WORKERS = re.compile(r"^\[shutdown\] Executor: |resorting to SIGKILL")
# Seconds: 5 for each of the TP, DP and EP communicators, and vLLM's own 5 for the rest.
_TEARDOWN_WITH_GRAPHS = 20
_EARLIEST_KILL = 3.0  # seconds; vLLM waits for 4 first, so an earlier kill is somebody else's
_SEEN_LATE = 1.0  # seconds by which a busy node can report an exit
_ENGINE_EXIT = 5  # seconds that an engine may need once its workers have gone


class KnownFlaw(Section):
    """An entry of core/compat/known_findings.yaml. Every part of its scope is required."""

    name: str
    kind: Kind
    message: Pattern
    hits: str  # a key of _HITS
    versions: VersionRange
    reason: str

    def explains(self, problem: Problem, run: RecordedRun) -> bool:
        return (
            problem.kind is self.kind
            and (process := problem.process or _maker_of(problem, run)) is not None
            and in_range(run.version, self.versions)
            and re.search(self.message, problem.message) is not None
            and _HITS[self.hits](problem, process, run)
        )


def _maker_of(leak: Problem, run: RecordedRun) -> Process | None:
    """Returns the first holder of a leaked file that is out of use; of several, the youngest."""
    left = run.recording.first(EventKind.LEFTOVERS)
    for file in left.fields["shm"] if left else ():
        if leak.message.startswith(f"/dev/shm/{file['name']} ") and not file["in_use"]:
            pids = file.get("first_held_by")
            return run.roster.get(file["node"], pids[-1]) if pids else None
    return None


def _is_a_workers_kill(problem: Problem, process: Process, run: RecordedRun) -> bool:
    """Whether the problem is a worker's SIGKILL, seen in its exit or in the executor's line."""
    if problem.time - run.signalled < _EARLIEST_KILL:
        return False
    if problem.finding:
        return _KILLS_WORKERS.search(problem.message) is not None
    return process.role is Role.WORKER


def _hits_worker_without_engine(problem: Problem, process: Process, run: RecordedRun) -> bool:
    nodes_per_engine = max(1, len(run.nodes) // run.topology.dp)
    # A signal to the whole group reaches the worker before it has begun to ignore it.
    was_signalled_itself = run.stop is not None and run.stop.get("to") == "group"
    return (
        (process.node - run.nodes.start) % nodes_per_engine > 0
        and _is_a_workers_kill(problem, process, run)
        and not (was_signalled_itself or has_cluster(run))
    )


def _hits_worker_with_nccl_in_graphs(problem: Problem, process: Process, run: RecordedRun) -> bool:
    manifest, topology = run.manifest, run.topology
    # Pipeline stages talk outside the graphs, and the DP engines of a dense model not at all.
    has_collectives = topology.tp > 1 or (topology.dp > 1 and manifest["model"].get("has_experts"))
    if manifest["device"] != "cuda" or manifest["mode"] == "eager" or not has_collectives:
        return False
    # With time for these waits, a worker that has to be killed hangs on something else.
    env = manifest["nodes"][process.node].get("env", {})
    if worker_grace(run.version, env) >= _TEARDOWN_WITH_GRAPHS:
        return False
    is_workers = _is_a_workers_kill(problem, process, run)
    return is_workers or _waited_for_its_worker(problem, process, run)


def _waited_for_its_worker(problem: Problem, process: Process, run: RecordedRun) -> bool:
    """Whether an engine's own time ran out while it waited for a worker, so both were killed."""
    if problem.finding:
        lines = (f for f in run.detector.findings if _KILLS_WORKERS.search(f.message))
        times = [line.time for line in lines if line.process.node == process.node]
    else:
        killed = (exit for exit in run.detector.exits if exit.code == -signal.SIGKILL)
        workers = (exit for exit in killed if exit.process.role is Role.WORKER)
        times = [exit.time for exit in workers if exit.process.parent is process]
    return any(abs(problem.time - time) <= _ENGINE_EXIT for time in times)


def _hits_output_task(problem: Problem, process: Process, run: RecordedRun) -> bool:
    """Whether the error is that of the API server's `output_handler` task.

    A request that the stop cut short has the same error, but under frames of its own.
    """
    frames = problem.finding.frames if problem.finding else []
    is_balanced_inside = (
        run.scenario_keys["parallel"].get("load_balancing", "internal") == "internal"
    )
    is_head = process.node == run.nodes.start or not is_balanced_inside
    is_api_server = process.role is Role.API_SERVER or (process.is_top and is_head)
    is_the_tasks = bool(frames) and frames[0].endswith(":output_handler")
    return run.entrypoint == "serve" and is_api_server and is_the_tasks


def _hits_ray_actor(problem: Problem, process: Process, run: RecordedRun) -> bool:
    parents_titles = process.parent.titles if process.parent else []
    is_raylets = any(title.partition(" ")[0].endswith("/raylet") for title in parents_titles)
    if process.daemon or _ended_before_its_turn(process, run):  # a daemon is the raylet's agent
        return False
    return is_raylets or (process.name is not None and process.name.is_ray_worker)


def _ended_before_its_turn(actor: Process, run: RecordedRun) -> bool:
    """With Ray as its DP back end, vLLM waits for its API servers, and then kills the actors.

    That can be at once, so no fixed time tells vLLM's kill from somebody else's.
    """
    was_signalled_itself = run.stop is not None and run.stop.get("to") == "group"
    if was_signalled_itself or not run.detector.evidence.has_ray_dp_backend:
        return False
    ends = {exit.process: exit.time for exit in run.detector.exits}
    servers = (p for p in ends if p.role is Role.API_SERVER and not p.is_top)
    return any(ends[server] - _SEEN_LATE > ends.get(actor, math.inf) for server in servers)


def _hits_file_of_killed_actor(problem: Problem, process: Process, run: RecordedRun) -> bool:
    codes = [exit.code for exit in run.detector.exits if exit.process is process]
    if codes == [-signal.SIGKILL]:
        return _hits_actor_of_dp_backend(problem, process, run)
    return codes == [1] and _hits_ray_actor(problem, process, run)


def _hits_actor_of_dp_backend(problem: Problem, process: Process, run: RecordedRun) -> bool:
    return run.detector.evidence.has_ray_dp_backend and _hits_ray_actor(problem, process, run)


_HITS: dict[str, Callable[[Problem, Process, RecordedRun], bool]] = {
    "workers-without-an-engine": _hits_worker_without_engine,
    "workers-with-nccl-in-graphs": _hits_worker_with_nccl_in_graphs,
    "output-task": _hits_output_task,
    "ray-actors": _hits_ray_actor,
    "actors-of-the-dp-backend": _hits_actor_of_dp_backend,
    "files-of-killed-ray-actors": _hits_file_of_killed_actor,
}


@cache
def known_flaws() -> list[KnownFlaw]:
    text = resources.files("harness.core.compat").joinpath("known_findings.yaml").read_text("utf-8")
    return [KnownFlaw(**entry) for entry in YAML(typ="safe", pure=True).load(text)]


def known_finding(problem: Problem, run: RecordedRun) -> KnownFinding | None:
    """Returns the known flaw of vLLM that explains a problem.

    Only the normal shutdown of a server that had worked can have one.
    """
    run = run.around(problem.process)
    if problem.time < run.signalled or run.was_broken_before_stop:
        return None
    if run.has_fault or run.was_stopped_starting:
        return None
    for flaw in known_flaws():
        if flaw.explains(problem, run):
            return KnownFinding(name=flaw.name, reason=flaw.reason, message=problem.message)
    return None


def applicable_known_failures(run: RecordedRun) -> list[KnownFailure]:
    """Returns the scenario's `known_failure` entries for this device and version."""
    entries: list[dict[str, Any]] = run.manifest["scenario"]["known_failure"]
    every = map(KnownFailure.model_validate, entries)
    return [known for known in every if known.applies_to(run.manifest["device"], run.version)]


def explain_all(
    causes: Sequence[Problem],
    problems: Sequence[Problem],
    known: Sequence[KnownFailure],
    run: RecordedRun,
) -> str | None:
    """Returns the entries' reasons if every single cause is a known failure, and else None."""
    reasons = []
    for cause in _to_be_named(causes, problems, known, run):
        match = next((entry for entry in known if _matches(entry, cause, run)), None)
        if match is None or _unnamed_links(cause, known, run):
            return None
        reasons.append(match.explanation)
    return " ".join(dict.fromkeys(reasons)) or None


def uncovered_notes(
    causes: Sequence[Problem], known: Sequence[KnownFailure], run: RecordedRun
) -> list[str]:
    """Says why the case is red although its root cause is a known failure."""
    new = [cause for cause in causes if not any(_matches(entry, cause, run) for entry in known)]
    if not causes or causes[0] in new:
        return []
    uncovered = [*(cause.message for cause in new), *_unnamed_links(causes[0], known, run)]
    return [f"The root cause is a known failure, but this is not: {text}" for text in uncovered[:1]]


def _unnamed_links(cause: Problem, known: Sequence[KnownFailure], run: RecordedRun) -> list[str]:
    """Returns the earlier errors of an exception chain that no entry names.

    A known error in a handler does not excuse the error that was being handled.
    """
    if not (links := cause.finding.hidden_links if cause.finding else []):
        return []
    stop = DURING_SHUTDOWN if _is_of_the_stop(cause, run) else ""
    return [
        stop + link
        for link in links
        if not any(re.search(k.message, text) for k in known for text in (link, stop + link))
    ]


def shutdown_failures(
    causes: Sequence[Problem], problems: Sequence[Problem], run: RecordedRun
) -> list[ShutdownFailure]:
    """Returns the causes that no `known_failure` covers, if only the shutdown has failed."""
    if not all(_is_of_the_stop(problem, run) for problem in (*causes, *problems)):
        return []
    if any(cause.is_machine or cause.kind is Kind.ILLEGAL_MEMORY_ACCESS for cause in causes):
        return []
    known = applicable_known_failures(run)
    named = _to_be_named(causes, problems, known, run)
    new = (cause for cause in named if not any(_matches(k, cause, run) for k in known))
    lines = [(cause.kind, _shutdown_line(cause, run)) for cause in new]
    lines += [(c.kind, link) for c in named for link in _unnamed_links(c, known, run)]
    return [ShutdownFailure(*line) for line in dict.fromkeys(lines)]


def _to_be_named(
    causes: Sequence[Problem],
    problems: Sequence[Problem],
    known: Sequence[KnownFailure],
    run: RecordedRun,
) -> list[Problem]:
    """Returns the problems that entries must match for the case to be green.

    An entry for the shutdown excuses no exit or kill that it does not name, even a knock-on one.
    """
    general = [entry for entry in known if not _is_for_the_stop(entry)]
    if all(any(_matches(entry, cause, run) for entry in general) for cause in causes):
        return [*causes]
    of_the_stop = (problem for problem in problems if _is_of_the_stop(problem, run))
    ends = (p for p in of_the_stop if p.kind in _OF_AN_EXIT and not p.finding)
    return [*dict.fromkeys([*causes, *ends])]


def _is_for_the_stop(entry: KnownFailure) -> bool:
    return entry.message.startswith(f"^{DURING_SHUTDOWN}")


def _matches(entry: KnownFailure, cause: Problem, run: RecordedRun) -> bool:
    if entry.kind is not cause.kind:
        return False
    if _is_for_the_stop(entry):
        line = _shutdown_line(cause, run)
        return _is_of_the_stop(cause, run) and re.search(entry.message, line) is not None
    return re.search(entry.message, cause.mentions()) is not None


def _is_of_the_stop(problem: Problem, run: RecordedRun) -> bool:
    return run.check_of(problem) is Check.SHUTDOWN


def _shutdown_line(problem: Problem, run: RecordedRun) -> str:
    """Says who failed, how and in which function. The message alone often lacks some of that."""
    text = " ".join(problem.message.split())
    if problem.finding:
        text = f"{run.roster.label(problem.finding.process)}: {text}"
    return DURING_SHUTDOWN + text + (f" (in {problem.function})" if problem.function else "")
