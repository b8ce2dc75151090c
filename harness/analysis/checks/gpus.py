"""What NVML and core dumps show: failing hardware, faults and their kernels, memory and ranks."""

import math
import re
import signal
from collections.abc import Callable, Iterator, Sequence

from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.compat import gpu_faults
from harness.core.kinds import OF_A_KERNEL, Kind
from harness.core.recording.format import (
    BLOCKING,
    WITH_DUMPS,
    DumpFields,
    Event,
    EventKind,
    GpuEventFields,
    GpuProcessFields,
)
from harness.core.recording.reader import Recording
from harness.core.text import counted, shorten
from harness.core.verdict import Failure, GpuUse, Kernel, Verdict

_EXIT_IS_SEEN_WITHIN = 0.25  # seconds
_SCRIPTS_KILL_LASTS = 5.0  # after that, it may be running its next engine
_ALMOST_AS_MUCH = 0.75
_LESS_THAN_A_CONTEXT = 64 << 20

NO_DEBUGGER = (
    "cuda-gdb, which reads core dumps, is not on PATH, in CUDA_HOME or in /usr/local/cuda. "
    "It comes with the CUDA toolkit, or by `conda install -c conda-forge cuda-gdb`"
)
_FRAME = re.compile(r'File "(?:[^"]*-packages/)?([^"]+)", line (\d+)')
_RERUNS = {WITH_DUMPS: "with core dumps", BLOCKING: "with CUDA_LAUNCH_BLOCKING"}


def hardware_events(recording: Recording) -> Iterator[tuple[Event[GpuEventFields], str]]:
    """Yields each event that shows a failing GPU, with a message for it."""
    events = (e for e in recording.all(EventKind.GPU_EVENT) if gpu_faults.is_of_hardware(e.fields))
    return ((event, _in_words(event, recording)) for event in events)


def hardware_problems(run: RecordedRun) -> list[Problem]:
    return [
        Problem(Kind.GPU_HARDWARE, event.time, message, is_fatal=True, is_machine=True)
        for event, message in hardware_events(run.recording)
    ]


def unreported_access(run: RecordedRun, others: Sequence[Problem]) -> list[Problem]:
    """Finds a fault that only the driver saw. A rank that hangs or stops may never print it."""
    faults = [event for event in _faults(run) if not _follows_a_kill(event, run)]
    accesses = [event for event in faults if event.fields["xid"] == gpu_faults.BAD_ACCESS]
    kind = Kind.ILLEGAL_MEMORY_ACCESS if accesses else Kind.CUDA_ERROR
    if not faults or any(problem.kind in (*OF_A_KERNEL, kind) for problem in others):
        return []
    event = min(accesses or faults, key=lambda event: "shared" in event.fields)
    message, is_broken = _in_words(event, run.recording), run.was_broken_before_stop
    if "shared" in event.fields and not is_broken:
        message += ", which may be that of another program on it; run on a GPU that is free"
        return [Problem(Kind.MACHINE, event.time, message, is_machine=True)]
    ranks = [
        rank for rank, gpu_uuid in _gpu_by_rank(run).items() if gpu_uuid == event.fields["gpu"]
    ]
    owners = [process for process in run.roster.holders if run.roster.rank(process) in ranks]
    owner = owners[0] if len(owners) == 1 else None
    is_fatal = is_broken and event.time < run.signalled
    problem = Problem(kind, event.time, message, owner, is_fatal=is_fatal)
    deaths = (e.time for e in run.detector.exits if e.process.holds_rank and e.code)
    problem.is_consequence = is_broken and not accesses and any(t < event.time for t in deaths)
    return [problem]


def _faults(run: RecordedRun) -> list[Event[GpuEventFields]]:
    """Returns the Xids that a program caused on the case's GPUs since vLLM was started."""
    recording = run.recording
    spawned = recording.first(EventKind.SPAWNED)
    own = {None, *(gpu["uuid"] for gpu in run.manifest.get("gpus", ()))}
    return [
        event
        for event in recording.all(EventKind.GPU_EVENT)
        if event.fields.get("xid") in gpu_faults.FAULTS_OF_A_PROGRAM and event.fields["gpu"] in own
        if spawned and event.time >= spawned.time
    ]


def _follows_a_kill(event: Event[GpuEventFields], run: RecordedRun) -> bool:
    """Whether a SIGKILL explains the Xid: kernels lose the memory of a rank that is killed."""
    planned = [
        f.time for f in run.recording.all(EventKind.FAULT) if f.fields["signal"] == "SIGKILL"
    ]
    if event.time >= min([run.clean_up, *planned]):
        return True
    lasts = _SCRIPTS_KILL_LASTS if run.entrypoint == "script" else math.inf
    return "during_kill" in event.fields or any(
        exit.time - _EXIT_IS_SEEN_WITHIN <= event.time <= exit.time + lasts
        for exit in run.detector.exits
        if exit.code == -signal.SIGKILL and exit.process.holds_rank and not planned
    )


def shared_gpu_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds ranks that share a GPU although the case has one for each."""
    manifest, world_size = run.manifest, run.topology.world_size
    gpus = manifest.get("gpus", ())
    if manifest.get("share_gpu") or len(gpus) < world_size:
        return
    gpu_by_rank, messages = _gpu_by_rank(run), []
    for gpu in gpus:
        if (
            len(
                ranks := sorted(r for r, gpu_uuid in gpu_by_rank.items() if gpu_uuid == gpu["uuid"])
            )
            > 1
        ):
            listed = " and ".join(map(str, ranks))
            messages.append(f"ranks {listed} sat on one device, GPU {gpu['index']}")
    # A script's other engines may still have been starting.
    if not messages and len(gpu_by_rank) < world_size and run.entrypoint != "script":
        messages += _unused(run, world_size)
    for message in messages:
        needed = f"the scenario needs {counted(world_size, 'GPU')}, but {message}"
        yield Problem(Kind.WRONG_TOPOLOGY, run.ready, needed)


def strayed_rank_problems(run: RecordedRun) -> Iterator[Problem]:
    """With roles, finds a rank on a GPU of another server's."""
    if not run.has_roles or run.manifest.get("share_gpu") or run.ready == math.inf:
        return
    indices, has_strayed = {gpu["uuid"]: gpu["index"] for gpu in run.manifest["gpus"]}, False
    for one in run.servers:
        own = {gpu["uuid"] for gpu in one.manifest["gpus"]}
        for rank, uuid in _gpu_by_rank(one).items():
            if uuid not in own:
                has_strayed, where = True, f"rank {rank} sat on GPU {indices[uuid]}"
                message = f"each server needs GPUs of its own, but {where}, which is another's"
                yield Problem(Kind.WRONG_TOPOLOGY, run.ready, message, server=one.server)
    # Without pids, only the counts show it. Each server has looked among its own GPUs.
    if not (has_strayed or any(any(shared_gpu_problems(one)) for one in run.servers)):
        for message in _unused(run, len(indices)):
            needed = f"each server needs GPUs of its own, but {message}"
            yield Problem(Kind.WRONG_TOPOLOGY, run.ready, needed)


def add_gpus(verdict: Verdict, run: RecordedRun) -> None:
    """Adds each GPU's memory, ranks and events to the verdict."""
    recording, manifest = run.recording, run.manifest
    gpu_by_rank = _gpu_by_rank(run)
    for gpu in manifest.get("gpus", ()) if recording.first(EventKind.GPU_MEMORY) else ():
        if (uuid := gpu["uuid"]) in (known.uuid for known in verdict.gpus):
            continue  # another server has it too
        before, peak, after = (_memory(recording, w).get(uuid) for w in ("before", "peak", "after"))
        events = (e.fields for e in recording.all(EventKind.GPU_EVENT) if e.fields["gpu"] == uuid)
        ranks = sorted(rank for rank, gpu_uuid in gpu_by_rank.items() if gpu_uuid == uuid)
        words = list(dict.fromkeys(map(gpu_faults.in_words, events)))
        verdict.gpus.append(GpuUse(uuid, gpu["index"], before, peak, after, ranks, words))
    excused = (_in_words(e, recording) for e in _faults(run) if _follows_a_kill(e, run))
    verdict.evidence_notes += [f"After a rank was killed, {e}" for e in dict.fromkeys(excused)]
    watched = manifest.get("gpus_watched")
    if watched is not None and any(gpu.uuid not in watched for gpu in verdict.gpus):
        verdict.evidence_notes.append("NVML gives no events here, so an Xid would go unseen")


def _gpu_by_rank(run: RecordedRun) -> dict[int, str]:
    """Returns each rank's GPU: the one with clearly most of its memory.

    A rank may also have a context on other GPUs.
    """
    memory_by_rank: dict[int, dict[str, int]] = {}
    for found in _processes(run.recording):
        process = run.roster.get(found["node"], found["pid"]) if "pid" in found else None
        if process and (rank := run.roster.rank(process)) is not None:
            memory_by_rank.setdefault(rank, {})[found["gpu"]] = found["bytes"] or 0
    gpu_by_rank = {}
    for rank, by_gpu in memory_by_rank.items():
        enough = _ALMOST_AS_MUCH * max(by_gpu.values())
        if len(likely := [gpu for gpu, used in by_gpu.items() if used >= enough]) == 1:
            gpu_by_rank[rank] = likely[0]
    return gpu_by_rank


def _unused(run: RecordedRun, needed: int) -> list[str]:
    """Finds an empty GPU beside one with several processes, which shows even without pids."""
    gpus, users = run.manifest["gpus"], [found["gpu"] for found in _processes(run.recording)]
    before, peak = (_memory(run.recording, when) for when in ("before", "peak"))
    shared = [gpu["index"] for gpu in gpus if users.count(gpu["uuid"]) > 1]
    empty = [
        gpu["index"]
        for gpu in gpus
        if (uuid := gpu["uuid"]) not in users
        and peak.get(uuid, math.inf) - before.get(uuid, 0) < _LESS_THAN_A_CONTEXT
    ]
    if not shared or len(gpus) - len(empty) >= needed:
        return []
    return [f"no process sat on GPU {empty[0]}, and several on GPU {shared[0]}"]


def _memory(recording: Recording, when: str) -> dict[str, int]:
    events = recording.all(EventKind.GPU_MEMORY)
    return next((event.fields["bytes"] for event in events if event.fields["when"] == when), {})


def _processes(recording: Recording) -> list[GpuProcessFields]:
    event = recording.first(EventKind.GPU_PROCESSES)
    return list(event.fields["processes"]) if event else []


def _in_words(event: Event[GpuEventFields], recording: Recording) -> str:
    indices = (g["index"] for g in recording.manifest["gpus"] if g["uuid"] == event.fields["gpu"])
    who = next((f"GPU {index} ({event.fields['gpu']})" for index in indices), "a GPU")
    return f"{who} had {gpu_faults.in_words(event.fields)}"


def kernel_fault(verdict: Verdict) -> Failure | None:
    """Returns the verdict's illegal memory access or device assert, if it has one."""
    return next((f for f in verdict.causes if f.kind in OF_A_KERNEL), None)


def add_own_kernel(verdict: Verdict, run: RecordedRun) -> None:
    """Names the faulting kernel from this launch's core dumps. It changes no outcome."""
    if not (event := run.recording.first(EventKind.CORE_DUMPS)):
        return
    notes = verdict.evidence_notes
    notes += [] if event.fields["has_debugger"] else [NO_DEBUGGER]
    if event.fields["is_on"] and not event.fields["dumps"] and kernel_fault(verdict):
        notes.append("Core dumps were on, but the driver wrote none")
    for dump in event.fields["dumps"][:1]:
        if "file" not in dump:
            notes.append(
                f"The core dump of {dump['bytes'] / 1e6:.0f} MB was not kept: it is over "
                "dump-limit, or the disk is nearly full"
            )
    for dump in event.fields["dumps"]:
        if not (output := dump.get("output")):
            continue
        reading = gpu_faults.read(output)
        if not reading.kernel:
            said = shorten(" ".join(output.split()), 300)
            notes.append(f"cuda-gdb named no kernel; it may be older than the driver: {said}")
            continue
        verdict.kernel = Kernel(
            found_by="core dump",
            part=None,
            rank=run.roster.rank(run.roster.get(dump["node"], dump["pid"])),
            name=reading.kernel,
            exception=reading.exception,
            device=_logged_device(run, dump) if reading.device is None else reading.device,
            source=reading.source,
            dump=dump.get("file"),
        )
        break
    _advise(verdict)


def add_reruns(
    verdict: Verdict, recording: Recording, judge_launch: Callable[[Recording], Verdict]
) -> None:
    """Names the faulting kernel from the reruns after a fault. It changes no outcome."""
    for name, how in _RERUNS.items():
        if not (part := recording.part(name)):
            continue
        rerun = judge_launch(part)
        verdict.evidence_notes += [
            n for n in rerun.evidence_notes if n not in verdict.evidence_notes
        ]
        if rerun.kernel:
            verdict.kernel = rerun.kernel
        elif name == BLOCKING and (fault := kernel_fault(rerun)):
            verdict.kernel = _launch_site(fault)
        if verdict.kernel:
            verdict.kernel.part = name
            verdict.kernel.dump = verdict.kernel.dump and f"{name}/{verdict.kernel.dump}"
            break
        verdict.evidence_notes.append(f"The rerun {how} {_how_it_went(part, rerun)}")
    _advise(verdict)


def _launch_site(fault: Failure) -> Kernel | None:
    """Returns where the kernel was launched, from a stack under CUDA_LAUNCH_BLOCKING=1."""
    frames = _FRAME.findall("\n".join(text for _, text in fault.excerpt))
    if not (fault.function or frames):
        return None
    ours = [frame for frame in frames if not frame[0].startswith(("torch/", "triton/"))]
    source = ":".join(ours[-1]) if ours else None
    return Kernel(
        found_by="blocking rerun",
        part=None,
        rank=fault.rank,
        source=source,
        launched_in=fault.function,
    )


def _how_it_went(part: Recording, rerun: Verdict) -> str:
    if kernel_fault(rerun):
        return "had the fault too, but did not name its kernel"
    if part.first(EventKind.INTERRUPTED):
        return "was cut short by the time for follow-ups, the deadline or a signal"
    if rerun.root_cause:
        return f"ended otherwise: {shorten(rerun.root_cause.message, 200)}"
    return f"was skipped: {rerun.reason}" if not rerun.has_run else "did not have the fault"


def _logged_device(run: RecordedRun, dump: DumpFields) -> int | None:
    own = (x for x in run.recording.lines() if (x.node, x.pid) == (dump["node"], dump["pid"]))
    return next((int(m[1]) for x in own if (m := gpu_faults.DEVICE_IN_LOG.search(x.text))), None)


def _advise(verdict: Verdict) -> None:
    if verdict.kernel and verdict.root_cause and verdict.root_cause.kind in OF_A_KERNEL:
        verdict.next_steps = [
            "Name the kernel in a report: the first run's stack is a bystander's."
        ]
