"""What the driver's Xid numbers, and NVML's other events, point at."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.record.format import GpuEventFields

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


def is_of_hardware(event: GpuEventFields) -> bool:
    return event.get("xid") in OF_HARDWARE or event.get("ecc") == "uncorrected" or "lost" in event


def in_words(event: GpuEventFields) -> str:
    if "xid" in event:
        meaning = (OF_A_PROGRAM | OF_HARDWARE).get(event["xid"], "see NVIDIA's Xid catalogue")
        return f"Xid {event['xid']} ({meaning})"
    return f"{event['ecc']} ECC errors" if "ecc" in event else "no answer to the driver"
