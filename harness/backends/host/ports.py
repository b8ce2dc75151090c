"""Loopback ports."""

import os
import re
import secrets
import socket
import time
from collections.abc import Container

from harness.backends.agent.supervisor import procfs
from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core.errors import MachineError, UsageError
from harness.core.waiting import Wait
from harness.scenario.ports import BLOCK

# Below the kernel's range for outgoing connections: vLLM binds a minute after we choose, and
# opens many connections meanwhile.
_USUAL_PORTS = "20000-31999"
_TIME_WAIT = 65.0  # Linux keeps a closed connection for a minute


def free_block(leased: Container[int | None] = (), count: int = 1) -> int:
    """Returns the first port of `count` free blocks in a row."""
    allowed = os.environ.get("VLLM_HARNESS_PORTS") or _USUAL_PORTS
    firsts = _blocks(allowed)
    unleased = [
        first
        for first in firsts
        if all(one in firsts and one not in leased for one in block_from(first, count)[::BLOCK])
    ]
    secrets.SystemRandom().shuffle(unleased)
    for first in unleased:
        if all(map(_can_bind, block_from(first, count))):
            return first
    # Only now, since a port with closed connections may also be one that a stranger has bound.
    closing = procfs.ports_with_only_closed_connections()
    for first in unleased:
        if all(port in closing or _can_bind(port) for port in block_from(first, count)):
            return first
    raise MachineError(f"found no {count * BLOCK} free ports in a row within {allowed}")


def _blocks(allowed: str) -> range:
    """Each starts at a multiple of its size, so that those of different ranges never overlap."""
    found = re.fullmatch(r"([0-9]{4,5})-([0-9]{4,5})", allowed)
    low, high = map(int, found.groups()) if found else (0, 0)
    firsts = range(low + -low % BLOCK, high + 2 - BLOCK, BLOCK)
    if not (firsts and low >= 1024 and high <= 65535):
        raise UsageError(
            f"VLLM_HARNESS_PORTS is '{allowed}'; give at least {2 * BLOCK} ports between 1024 "
            f"and 65535, such as {_USUAL_PORTS}"
        )
    return firsts


def block_from(first: int, count: int = 1) -> range:
    return range(first, first + count * BLOCK)


def outwait_closed_connections(first: int, reuses_address: bool, count: int = 1) -> None:
    """Waits out TIME_WAIT, which blocks a port unless both servers set SO_REUSEADDR."""
    deadline = time.monotonic() + _TIME_WAIT
    with Wait(f"waiting for the closed connections of port {first} to expire"):
        while time.monotonic() < deadline:
            ports = block_from(first, count)
            refused = {port for port in ports if not _can_bind(port, reuses_address)}
            if not (refused and refused & procfs.ports_with_only_closed_connections()):
                return
            time.sleep(0.5)


def _can_bind(port: int, reuses_address: bool = False) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuses_address)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True
