"""Loopback ports."""

import secrets
import socket

from harness.errors import MachineError

LOOPBACK = "127.0.0.1"
# Below the kernel's range for outgoing connections: vLLM binds a minute after we choose, and
# opens many connections meanwhile.
_PORTS = range(20_000, 32_000)


def free_ports(count: int) -> list[int]:
    chosen: set[int] = set()
    for _ in range(1000):
        port = secrets.choice(_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        chosen.add(port)
        if len(chosen) == count:
            return list(chosen)
    raise MachineError(f"found no free port from {_PORTS.start} to {_PORTS.stop}")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0
