"""The devices, capabilities and ulimits of a `container`, in the forms that Docker takes."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from harness.core.text import did_you_mean
from harness.scenario.values import without_variables, written_as

# From capabilities(7), and ALL.
_CAPABILITIES = re.split(
    r"\s+",
    """ALL AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND BPF CHECKPOINT_RESTORE CHOWN
    DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE
    MAC_ADMIN MAC_OVERRIDE MKNOD NET_ADMIN NET_BIND_SERVICE NET_BROADCAST NET_RAW PERFMON SETFCAP
    SETGID SETPCAP SETUID SYS_ADMIN SYS_BOOT SYS_CHROOT SYS_MODULE SYS_NICE SYS_PACCT SYS_PTRACE
    SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG SYSLOG WAKE_ALARM""",
)
_ULIMITS = re.split(
    r"\s+",
    """core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime sigpending
    stack""",
)


def _device(value: Any) -> str:
    form = "write it like /dev/infiniband, or HOST_PATH:PATH_INSIDE"
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"this is no device; {form}")
    words = re.sub(r":rwm?$", "", without_variables(value)).split(":")
    paths = [os.path.normpath(word) for word in words]
    if len(paths) > 2 or not all(path.startswith("/dev/") for path in paths):
        raise ValueError(f"{value!r} is no device below /dev; {form}")
    if re.fullmatch(r"/dev/nvidia\d+", paths[0]):
        raise ValueError(f"a case gets the GPUs that are free, by itself; remove {paths[0]}")
    if paths[-1] == "/dev/shm":
        raise ValueError("a container has its own /dev/shm; set `shm_size`")
    return ":".join(dict.fromkeys(paths))


def _capability(value: Any) -> str:
    name = str(value).upper().removeprefix("CAP_")
    if name not in _CAPABILITIES:
        hint = did_you_mean(name, map(str.lower, _CAPABILITIES))
        raise ValueError(f"{value!r} is no capability; {hint}")
    return name


def _ulimit_name(name: str) -> str:
    if name not in _ULIMITS:
        raise ValueError(f"{name!r} is no ulimit; {did_you_mean(name, _ULIMITS)}")
    return name


def _ulimit(value: Any) -> int:
    is_pair = isinstance(value, dict) and set(value) == {"soft", "hard"}
    ends = {
        str(end).replace("unlimited", "-1")
        for end in (value.values() if is_pair else str(value).split(":"))
    }
    if not all(re.fullmatch(r"-1|[0-9]{1,18}", end) for end in ends):
        raise ValueError(f"{value!r} is no limit; write a whole number, or -1 for none")
    if len(ends) > 1:
        raise ValueError("one number is both the soft and the hard limit; write the soft one")
    return int(ends.pop())


def _each_once(values: list[str]) -> list[str]:
    return list(dict.fromkeys(values))


Devices = Annotated[list[Annotated[str, BeforeValidator(_device)]], AfterValidator(_each_once)]
Capabilities = Annotated[
    list[Annotated[str, BeforeValidator(_capability)]], AfterValidator(_each_once)
]
Ulimits = dict[
    Annotated[str, AfterValidator(_ulimit_name)],
    Annotated[int, BeforeValidator(_ulimit), written_as("integer", "string", "object")],
]
