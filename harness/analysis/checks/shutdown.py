"""The check of shutdown: what was left when every process should have gone."""

import signal
from collections.abc import Iterator

from harness.analysis.checks.problem import Problem
from harness.analysis.checks.ray_cluster import has_cluster
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.checks.role_faults import recovery_seconds
from harness.analysis.logs.detector import Exit
from harness.analysis.logs.roster import Process
from harness.core.gpus import leaked_gpu_memory
from harness.core.kinds import Kind
from harness.core.recording.format import Event, EventKind, LeftoversFields
from harness.core.text import counted
from harness.core.verdict import Ending

# Python's resource tracker removes these, but only once every process that it serves has gone.
_TRACKED_SHM = ("psm_", "sem.mp-")
_SINCE: dict[str, str] = {
    EventKind.SIGNAL: "the signal",
    EventKind.FAULT: "the fault",
    EventKind.FINISHED: "the work's end",
}


def leftover_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds processes, files in /dev/shm, ports and GPU memory that outlasted the shutdown."""
    left = run.recording.first(EventKind.LEFTOVERS)
    for own in run.servers if left else ():
        yield from _leftovers(own, run)
    if run.has_roles and left and run.is_stop_judged and not left.fields["processes"]:
        waits = (e for e in run.recording.all(EventKind.GAVE_UP) if "server" not in e.fields)
        for wait in (event for event in waits if event.fields["stage"] == "shutdown"):
            message = f"a process was still running {wait.fields['seconds']:g} s after the signal"
            yield Problem(Kind.HANG, left.time, message, is_consequence=run.was_broken_before_stop)


def _leftovers(run: RecordedRun, whole: RecordedRun) -> Iterator[Problem]:
    left, of_all = (one.recording.first(EventKind.LEFTOVERS) for one in (run, whole))
    if left is None or of_all is None or not run.is_stop_judged:
        return
    lingering = list(_processes(run, left))
    yield from lingering
    # With roles, any server's process may be what holds a port or a shared GPU.
    has_survivors = bool(lingering or of_all.fields["processes"])
    for message, may_be_in_use, is_its_own in _resources(run, left, whole):
        # What a crashed or a surviving process holds is only a consequence.
        is_explained = run.was_broken_before_stop or (may_be_in_use and has_survivors)
        server = run.server if is_its_own else None
        yield Problem(
            Kind.RESOURCE_LEAK, left.time, message, server=server, is_consequence=is_explained
        )


def ended_early(leak: Problem, run: RecordedRun) -> list[Exit]:
    """Returns the ranks that SIGTERM may have ended before they removed a leaked file.

    vLLM gives its workers a few seconds to exit, which a busy machine can make too few.
    """
    return [
        exit
        for exit in run.detector.exits
        if leak.message.startswith("/dev/shm/") and exit.process.holds_rank
        if exit.code == -signal.SIGTERM and run.signalled < exit.time < run.clean_up
    ]


def leak_notes(run: RecordedRun, causes: list[Problem]) -> list[str]:
    return [
        f"SIGTERM ended {run.roster.label(exit.process)} "
        f"{exit.time - run.signalled:.1f} s into the stop, perhaps before it had cleaned up; "
        "vLLM does that to slow workers, so try an idle machine"
        for exit in dict.fromkeys(exit for cause in causes for exit in ended_early(cause, run))
    ]


def _processes(run: RecordedRun, left: Event[LeftoversFields]) -> Iterator[Problem]:
    alive = [run.roster.get(entry["node"], entry["pid"]) for entry in left.fields["processes"]]
    if not run.recording.first(EventKind.RAY_STOP):  # it stays up for as long as vLLM does
        alive = [process for process in alive if not process.is_rays]
    waits = [e for e in run.recording.all(EventKind.GAVE_UP) if e.fields["stage"] == "shutdown"]
    since = _SINCE[run.end.kind] if run.end else "the end"
    after = f"{waits[0].fields['seconds']:g} s after {since}" if waits else "at the end"
    # With roles, any server's process may be the one that was waited for.
    if waits and not alive and (not run.server or "server" in waits[0].fields):
        message = f"a process was still running {after}"
        yield Problem(Kind.HANG, left.time, message, is_consequence=run.was_broken_before_stop)

    hung_nodes = {process.node for process in alive if process.is_top}
    if hung_nodes and has_cluster(run):  # its one server has actors on every node
        hung_nodes = {process.node for process in alive}
    vital = [process for process in alive if process.is_vital]
    for process in sorted(alive, key=lambda process: not process.holds_rank):
        who = run.roster.label(process)
        if not process.is_vital:
            who += f" ({process.titles[-1][:80]})" if process.titles else ""
        is_consequence = not process.is_vital and _serves_any(process, vital)
        if process.node in hung_nodes:
            kind, message = Kind.HANG, f"{who} was still running {after}"
            is_consequence |= run.was_broken_before_stop
        else:
            kind, message = Kind.RESOURCE_LEAK, f"{who} outlived its server: still running {after}"
        yield Problem(kind, left.time, message, process, is_consequence=is_consequence)


def _serves_any(helper: Process, vital: list[Process]) -> bool:
    """Whether a helper process is only there because one of `vital` still is."""
    if any("multiprocessing.resource_tracker" in title for title in helper.titles):
        return bool(vital)
    return any(ancestor in vital for ancestor in helper.lineage())


def _resources(
    run: RecordedRun, left: Event[LeftoversFields], whole: RecordedRun
) -> Iterator[tuple[str, bool, bool]]:
    """Yields each leak, whether a survivor may keep it, and whether it is surely this server's."""
    has_own_shm = run.manifest.get("runtime") == "docker"
    has_own_shm &= run.scenario_keys.get("container", {}).get("ipc") != "host"
    listed = (file for e in whole.recording.all(EventKind.LEFTOVERS) for file in e.fields["shm"])
    claimed = {file["name"] for file in listed if file["ours"] and run is not whole}
    files = [] if run.has_fault else left.fields["shm"]  # a rank that is killed cannot clean up
    for file in (one for one in files if one["ours"] or run.peer_fault is None):
        if file["name"] in claimed and not file["ours"]:
            continue  # another server's
        owner = "" if file["ours"] else "; it appeared during the run, with no owner in sight"
        size = counted(file["bytes"], "byte")
        may_be_in_use = file["in_use"] or file["name"].startswith(_TRACKED_SHM)
        message = f"/dev/shm/{file['name']} was left behind ({size}){owner}"
        yield message, may_be_in_use, file["ours"] or has_own_shm
    for port in left.fields["ports"]:
        yield f"port {port} is still open", True, False
    memory = {
        event.fields["when"]: event.fields["bytes"]
        for event in run.recording.all(EventKind.GPU_MEMORY)
    }
    if "after" in memory:
        for uuid, grown in leaked_gpu_memory(memory["before"], memory["after"]).items():
            if run is whole or any(gpu["uuid"] == uuid for gpu in run.manifest["gpus"]):
                message = f"{grown >> 20} MiB more memory than before is in use on {uuid}"
                yield message, True, not run.manifest.get("share_gpu")


def ending_figures(run: RecordedRun) -> Ending | None:
    """Returns how requests and processes ended after a fault, or a stop in startup or load."""
    end, left = run.end, run.recording.first(EventKind.LEFTOVERS)
    if not (end and left):
        return None
    if run.fault:
        rank = None if run.fault["rank"] is None else f"rank {run.fault['rank']}"
        signal, to = run.fault["signal"], " of ".join(filter(None, (rank, run.fault.get("server"))))
    elif run.stop and run.stopped_when in ("load", "startup"):
        signal, to = run.stop["signal"], run.stop["to"]
    else:
        return None
    requests = run.recording.all(EventKind.REQUEST)
    stressed = [r for r in requests if r.fields["stage"] == "stress" and r.time >= end.time]
    whole = sum(r.fields["finish_reason"] == "length" or "pooled" in r.fields for r in stressed)
    victim = next((own for own in run.servers if own.has_fault), run)
    exits = [e.time for e in victim.detector.exits if e.time <= left.time and not e.process.daemon]
    return Ending(
        signal=signal,
        to=to,
        completed=whole,
        failed=len(stressed) - whole,
        seconds=None if left.fields["processes"] or not exits else round(exits[-1] - end.time, 3),
        recovery_seconds=recovery_seconds(run),
    )
