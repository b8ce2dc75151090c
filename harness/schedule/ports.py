"""Loopback ports."""

import os
import re
import secrets
import socket
from collections.abc import Container

from harness.errors import MachineError, UsageError
from harness.runtime.supervisor.loopback import LOOPBACK

# Below the kernel's range for outgoing connections: vLLM binds a minute after we choose, and
# opens many connections meanwhile.
_USUAL_PORTS = "20000-31999"
_BLOCK = 16  # offline DP counts on from its master port


def free_block(leased: Container[int | None] = ()) -> int:
    """The first of several ports in a row."""
    allowed = os.environ.get("VLLM_HARNESS_PORTS") or _USUAL_PORTS
    firsts = _blocks(allowed)
    for _ in range(1000):
        first = secrets.choice(firsts)
        if first not in leased and all(map(_is_free, block_from(first))):
            return first
    raise MachineError(f"found no {_BLOCK} free ports in a row within {allowed}")


def _blocks(allowed: str) -> range:
    """Each starts at a multiple of its size, so that those of different ranges never overlap."""
    found = re.fullmatch(r"([0-9]{4,5})-([0-9]{4,5})", allowed)
    low, high = map(int, found.groups()) if found else (0, 0)
    firsts = range(low + -low % _BLOCK, high + 2 - _BLOCK, _BLOCK)
    if not (firsts and low >= 1024 and high <= 65535):
        raise UsageError(
            f"VLLM_HARNESS_PORTS is '{allowed}'; give at least {2 * _BLOCK} ports between 1024 "
            f"and 65535, such as {_USUAL_PORTS}"
        )
    return firsts


def block_from(first: int) -> range:
    return range(first, first + _BLOCK)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True
