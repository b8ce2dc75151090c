"""The kernel behind an illegal access or a device assert. Nothing here changes an outcome."""

import re
from collections.abc import Callable

from harness.dialect import cuda_gdb
from harness.judge.story import Story
from harness.judge.verdict import Failure, Kernel, Verdict
from harness.kinds import OF_A_KERNEL
from harness.record.format import BLOCKING, WITH_DUMPS, DumpFields, EventKind
from harness.record.reader import Recording
from harness.text import shorten

NO_DEBUGGER = (
    "cuda-gdb, which reads core dumps, is not on PATH, in CUDA_HOME or in /usr/local/cuda. "
    "It comes with the CUDA toolkit, or by `conda install -c conda-forge cuda-gdb`"
)
_FRAME = re.compile(r'File "(?:[^"]*-packages/)?([^"]+)", line (\d+)')
_RERUNS = {WITH_DUMPS: "with core dumps", BLOCKING: "with CUDA_LAUNCH_BLOCKING"}


def kernel_fault(verdict: Verdict) -> Failure | None:
    return next((f for f in verdict.causes if f.kind in OF_A_KERNEL), None)


def add_own_kernel(verdict: Verdict, story: Story) -> None:
    """From the dumps of this one launch."""
    if not (event := story.recording.first(EventKind.CORE_DUMPS)):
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
        reading = cuda_gdb.read(output)
        if not reading.kernel:
            said = shorten(" ".join(output.split()), 300)
            notes.append(f"cuda-gdb named no kernel; it may be older than the driver: {said}")
            continue
        verdict.kernel = Kernel(
            found_by="core dump",
            part=None,
            rank=story.roster.rank(story.roster.get(dump["node"], dump["pid"])),
            name=reading.kernel,
            exception=reading.exception,
            device=_logged_device(story, dump) if reading.device is None else reading.device,
            source=reading.source,
            dump=dump.get("file"),
        )
        break
    _advise(verdict)


def add_reruns(
    verdict: Verdict, recording: Recording, judge_launch: Callable[[Recording], Verdict]
) -> None:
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


def _logged_device(story: Story, dump: DumpFields) -> int | None:
    own = (x for x in story.recording.lines() if (x.node, x.pid) == (dump["node"], dump["pid"]))
    return next((int(m[1]) for x in own if (m := cuda_gdb.DEVICE_IN_LOG.search(x.text))), None)


def _advise(verdict: Verdict) -> None:
    if verdict.kernel and verdict.root_cause and verdict.root_cause.kind in OF_A_KERNEL:
        verdict.next_steps = [
            "Name the kernel in a report: the first run's stack is a bystander's."
        ]
