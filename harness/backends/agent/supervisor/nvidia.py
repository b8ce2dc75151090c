"""This node's GPUs, from the tool that comes with the driver."""

from __future__ import annotations

import subprocess
from typing import Any

_FIELDS = "index,uuid,memory.total,memory.used,driver_version,compute_cap,name"
_PATIENCE = 45  # less than the harness has with the supervisor


def report() -> dict[str, Any]:
    """The `gpus` that this process may open, in PCI order, or an `error`."""
    try:
        done = subprocess.run(
            ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_PATIENCE,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"error": f"no working GPU: nvidia-smi does not run: {error}"}
    try:
        done.check_returncode()
        return {"gpus": [_gpu(row) for row in done.stdout.splitlines() if row[:1].isdigit()]}
    except (ValueError, subprocess.CalledProcessError):
        return {"error": f"no working GPU: nvidia-smi says '{done.stdout.strip()[:300]}'"}


def _gpu(row: str) -> dict[str, Any]:
    index, uuid, total, used, driver, capability, name = row.split(", ", 6)
    return {
        "index": int(index),
        "uuid": uuid,
        "name": name,
        "memory_bytes": int(total) << 20,
        "used_bytes": int(used) << 20,
        "driver": driver,
        "compute_capability": capability,
    }
