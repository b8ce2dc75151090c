"""A hang's stacks: which are equal, and which rank is the odd one out."""

from collections.abc import Iterator, Mapping, Sequence

from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.compat import waits
from harness.core.kinds import OF_A_HANG
from harness.core.recording.format import (
    EventKind,
    Frame,
    LastCollectiveFields,
    ProcessStateFields,
    StackFields,
)
from harness.core.verdict import Failure, Hang, StackGroup, Verdict

FROZEN, IDLE, ELSEWHERE, UNKNOWN = "frozen", "waiting for work", "stuck", "without a stack"
FOR_PEERS, FOR_THE_GPU = "waiting for peers", "waiting for the GPU"
_STATES = {"R": "running", "S": "sleeping", "D": "in uninterruptible sleep", "T": "stopped"}
_MAY_NOT_TRACE = (
    ". It may not trace here: use --runtime docker, or `sysctl kernel.yama.ptrace_scope=0`"
)
_MOST_NOTED = 3


def frame_in_words(frame: Frame) -> str:
    function, file, line = frame
    return f"{function} ({file})" if line is None else f"{function} ({file}:{line})"


def state_in_words(process: ProcessStateFields) -> str:
    state = _STATES.get(process["state"], process["state"])
    where = f" in {process['wchan']}" if process["wchan"] else ""
    cpu = "" if process["cpu"] is None else f", {process['cpu']:.0%} CPU"
    return state + where + cpu


def add_hang(verdict: Verdict, run: RecordedRun) -> None:
    """Adds the grouped stacks to the verdict, and blames the odd rank if none is named yet."""
    root = verdict.root_cause
    run = _suspect(run, root) if root and run.has_roles else run
    taken = run.recording.first(EventKind.STACKS)
    if not (root and taken):
        return
    groups = _groups(taken.fields["processes"], run)
    odd = odd_group([group for group in groups if group.ranks])
    groups.sort(key=lambda group: (group is not odd, not group.ranks, group.ranks))
    apart = list(_collectives_apart(taken.fields["collectives"]))
    verdict.hang = Hang(odd.ranks if odd else [], groups, taken.fields["gpu_utilisation"], apart)
    troubles = [
        *taken.fields["trouble"],
        *(p["trouble"] for p in taken.fields["processes"] if not p["frames"]),
    ]
    verdict.evidence_notes += [_why_no_stack(text) for text in dict.fromkeys(troubles) if text]

    if root.kind not in OF_A_HANG:
        return
    if any(group.frames for group in groups):
        verdict.next_steps = ["Attach the folder stacks/ to a report: it has every thread."]
    if odd and len(odd.ranks) == 1 and root.rank is None:
        root.rank, root.ranks = odd.ranks[0], odd.ranks
        root.position = run.roster.position(root.rank) or None
        if run.server:
            root.role, root.replica = run.server.role, run.server.replica


def _suspect(run: RecordedRun, root: Failure) -> RecordedRun:
    """Returns the server that the root cause names, or else one whose ranks are not all idle."""

    def suspicion(own: RecordedRun) -> tuple[bool, bool, bool]:
        taken = own.recording.first(EventKind.STACKS)
        groups = [g for g in _groups(taken.fields["processes"] if taken else (), own) if g.ranks]
        is_named = own.server and (own.server.role, own.server.replica) == (root.role, root.replica)
        doings = {group.doing for group in groups}
        return bool(is_named and groups), FROZEN in doings, bool(doings - {IDLE})

    return max(run.servers, key=suspicion)


def only_waiting(run: RecordedRun) -> set[tuple[int, int]]:
    """Returns the node and pid of each process whose stack shows it waiting, even by spinning."""
    taken = run.recording.first(EventKind.STACKS)
    return {
        (found["node"], found["pid"])
        for found in (taken.fields["processes"] if taken else ())
        if _doing(found)[0] in (IDLE, FOR_PEERS, FOR_THE_GPU)
    }


def compile_notes(run: RecordedRun) -> list[str]:
    waits_past_stall = run.recording.all(EventKind.COMPILING)
    return [
        f"vLLM was silent for over {event.fields['seconds']:g} s (timeouts.stall) "
        f"while it compiled: {event.fields['sign']}"
        for event in waits_past_stall[:_MOST_NOTED]
    ]


def odd_group(groups: Sequence[StackGroup]) -> StackGroup | None:
    """Returns the ranks that most likely cause the hang.

    Whoever waits for a peer is not the cause. Of the rest, it is the group in the minority.
    """
    if frozen := [group for group in groups if group.doing == FROZEN]:
        return frozen[0] if len(frozen) == 1 else None
    if len(groups) < 2 or any(group.doing == UNKNOWN for group in groups):
        return None
    suspects = [group for group in groups if group.doing != FOR_PEERS] or list(groups)
    # A collective on a GPU returns at once, and the wait for it shows later.
    suspects = [group for group in suspects if group.doing != FOR_THE_GPU] or suspects
    ranked = sorted(suspects, key=_suspicion)
    is_tied = len(ranked) > 1 and _suspicion(ranked[0]) == _suspicion(ranked[1])
    return None if is_tied else ranked[0]


def _suspicion(group: StackGroup) -> tuple[int, bool]:
    return len(group.ranks), group.doing == IDLE


def _groups(processes: Sequence[StackFields], run: RecordedRun) -> list[StackGroup]:
    groups: dict[object, StackGroup] = {}
    for found in processes:
        process = run.roster.get(found["node"], found["pid"])
        rank, (doing, settled) = run.roster.rank(process), _doing(found)
        python = [frame for frame in settled if frame[2] is not None]
        place = frame_in_words(python[0]) if python else None
        frames = list(map(frame_in_words, found["frames"]))
        # Without lines, and only the last steps: a rank may be a worker, or its engine itself.
        path = () if doing == IDLE else tuple((function, file) for function, file, _ in python[:8])
        group = groups.setdefault(
            (rank is None, doing, path),
            StackGroup([], [], doing, state_in_words(found), place, frames),
        )
        group.processes.append(run.roster.label(process))
        group.ranks = sorted([*group.ranks, *([] if rank is None else [rank])])
    return list(groups.values())


def _doing(process: StackFields) -> tuple[str, Sequence[Frame]]:
    """Returns what a process is doing, and its frames from the wait outwards.

    The inner frames are left out, since a process that polls is caught anywhere.
    """
    frames = process["frames"]
    if process["state"] == "T":
        return FROZEN, frames
    kinds = ((waits.FOR_WORK, IDLE), (waits.FOR_PEERS, FOR_PEERS), (waits.FOR_THE_GPU, FOR_THE_GPU))
    words = list(map(frame_in_words, frames))
    for depth in reversed(range(len(frames))):
        is_at_work = any(map(waits.AT_WORK.match, words[:depth]))
        for pattern, doing in kinds:
            if pattern.match(words[depth]) and not (doing == IDLE and is_at_work):
                return doing, frames[depth:]
    return ELSEWHERE if frames else UNKNOWN, frames


def _collectives_apart(by_rank: Mapping[str, Sequence[LastCollectiveFields]]) -> Iterator[str]:
    """Describes each process group whose ranks are within or at different collectives."""
    by_group: dict[str, dict[str, list[str]]] = {}
    for rank in sorted(by_rank, key=lambda rank: (len(rank), rank)):
        for last in by_rank[rank]:
            how = "after" if last["is_done"] else "in"
            where = f"{how} number {last['number']}, {last['name']} of {last['sizes']}"
            by_group.setdefault(last["group"], {}).setdefault(where, []).append(rank)
    for group, places in by_group.items():
        if len(places) > 1 or any(where.startswith("in ") for where in places):
            told = (f"rank {', '.join(ranks)} {where}" for where, ranks in places.items())
            yield f"group {group}: {'; '.join(told)}"


def _why_no_stack(trouble: str) -> str:
    if "does not run" in trouble:
        return f"No stacks: {trouble}. `pip install py-spy` beside the harness brings it"
    is_refused = "permi" in trouble.lower() or "EPERM" in trouble
    advice = _MAY_NOT_TRACE if is_refused else ""
    return f"No stack of a process: {trouble.rstrip('.')}{advice}"
