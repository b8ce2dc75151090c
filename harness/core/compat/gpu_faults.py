"""How the NVIDIA driver and cuda-gdb report a GPU's faults."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from harness.core.recording.format import GpuEventFields

# The driver's Xid numbers, and what they point at.
BAD_ACCESS = 31
FAULTS_OF_A_PROGRAM = {
    8: "a kernel timed out",
    13: "a kernel's exception",
    BAD_ACCESS: "an access to an unmapped address",
    32: "a corrupt stream of commands",
    43: "a program was stopped after its fault",
    69: "an illegal command",
    109: "a context switch timed out",
}
# 45 also follows a plain signal to a program that has work on the GPU.
OF_A_PROGRAM = {**FAULTS_OF_A_PROGRAM, 45: "the driver cleaned up after a program"}
OF_HARDWARE = {
    48: "a double-bit ECC error",
    62: "its microcontroller halted",
    63: "failing memory is being retired",
    64: "failing memory could not be retired",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
    119: "its firmware does not answer",
    120: "an error of its firmware",
    140: "an unrecovered ECC error",
}

_EXCEPTION = re.compile(r"^CUDA Exception: (.+)", re.MULTILINE)
# A warp runs on after its fault, so this line is exact where the backtrace is not.
_TRIGGER = re.compile(r"^The exception was triggered at PC 0x[0-9a-f]+(.*)", re.MULTILINE)
_SOURCE = re.compile(r"\((\S+:\d+)\)$")
# Functions that were inlined come first; the kernel is the frame with the launch's shape.
_KERNEL_FRAME = re.compile(r"^#\d+ +(?:0x[0-9a-f]+ in )?(.+?)<<<", re.MULTILINE)
_FRAME_SOURCE = re.compile(r"^#0 .* at (\S+:\d+)$", re.MULTILINE)
_DEVICE = re.compile(r"(?:focus .*, |triggered in )device (\d+)")
DEVICE_IN_LOG = re.compile(r"coredump: +- Device: (\d+)")


def is_of_hardware(event: GpuEventFields) -> bool:
    """Whether an Xid or another NVML event points at the GPU itself, and not at a program."""
    return event.get("xid") in OF_HARDWARE or event.get("ecc") == "uncorrected" or "lost" in event


def in_words(event: GpuEventFields) -> str:
    if "xid" in event:
        meaning = (OF_A_PROGRAM | OF_HARDWARE).get(event["xid"], "see NVIDIA's Xid catalogue")
        return f"Xid {event['xid']} ({meaning})"
    return f"{event['ecc']} ECC errors" if "ecc" in event else "no answer to the driver"


class CoreDumpReport(NamedTuple):
    """What cuda-gdb says about a GPU's core dump."""

    kernel: str | None
    exception: str | None
    source: str | None
    device: int | None


def read(output: str) -> CoreDumpReport:
    """Parses what cuda-gdb prints when it opens a core dump."""

    def first(pattern: re.Pattern[str], text: str = output) -> str | None:
        found = pattern.search(text)
        return found[1].strip() if found else None

    trigger, device = first(_TRIGGER) or "", first(_DEVICE)
    return CoreDumpReport(
        kernel=_SOURCE.sub("", trigger).strip() or first(_KERNEL_FRAME),
        exception=first(_EXCEPTION),
        source=first(_SOURCE, trigger) or first(_FRAME_SOURCE),
        device=None if device is None else int(device),
    )
