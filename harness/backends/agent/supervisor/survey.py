"""Another machine's address, ports and GPUs, as JSON. It runs once, before any supervisor."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import random
import socket
import struct
import subprocess
import sys
from typing import Any

from . import cuda, nvidia
from .loopback import LOOPBACK

_SIOCGIFADDR = 0x8915
_PORTS = range(20_000, 32_000)  # below the kernel's range for outgoing connections
_BLOCK = 16  # offline DP counts on from its master port


def main() -> None:
    print("survey", json.dumps(describe(json.loads(sys.argv[2]))))


def describe(asked: dict[str, Any]) -> dict[str, Any]:
    name, trial = asked.get("name") or os.environ["SLURMD_NODENAME"], asked.get("in_private_shm")
    facts: dict[str, Any] = {
        "name": name,
        "cores": sorted(os.sched_getaffinity(0)),
        "kernel": os.uname().release,
        "architecture": os.uname().machine,
        **identity(),
        "ports": _free_ports(asked["port_blocks"] * _BLOCK),
        "has_private_shm": trial and _succeeds([*trial, sys.executable, "-V"]),
        "granted": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }
    peers = [address for node, address in asked["addresses"].items() if node != name]
    try:
        address = _address_towards(peers[0]) if peers else LOOPBACK
        facts.update(address=address, interface=_interface_of(address))
    except OSError as error:
        facts["error"] = f"it finds no IPv4 route to {peers[0]}: {error}"
    if asked["wants_gpus"]:
        facts.update(nvidia.report(), **cuda.driver())
        facts["missing_tools"] = cuda.missing_tools(asked["search_paths"])
    return facts


def identity() -> dict[str, str]:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return {"boot_id": file.read().strip(), "network": os.readlink("/proc/self/ns/net")}


def _free_ports(count: int) -> list[int]:
    for first in random.sample(_PORTS[::_BLOCK], len(_PORTS) // _BLOCK):
        if all(map(_is_free, range(first, first + count))):
            return [first, first + 1, first + 2]
    sys.exit(f"found no free ports from {_PORTS.start} to {_PORTS.stop}")


def _is_free(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind(("", port))  # on every address; nothing listens
        return True
    return False


def _succeeds(command: list[str]) -> bool:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def _address_towards(peer: str) -> str:
    """Finds our address from the routes, since a host's own name often resolves to loopback."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, _PORTS.start))
        return str(probe.getsockname()[0])


def _interface_of(address: str) -> str:
    for _, name in socket.if_nameindex():
        with socket.socket() as probe, contextlib.suppress(OSError):
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            if socket.inet_ntoa(answer[20:24]) == address:
                return name
    raise OSError(f"{address} is no interface's first address")
