"""A plain all-reduce with the target's torch, and what the machine looks like without torch.

It runs inside the target, once on each node, and starts that node's ranks.
"""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import fcntl
import importlib
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from typing import Any

_SIOCGIFFLAGS, _IFF_UP = 0x8913, 1
_ELEMENTS = 1 << 20  # large enough for NCCL's ordinary protocol
_AFTER_A_FAILURE = 3.0  # for the other ranks to fail alike

with open(os.environ["HARNESS_JOB"], encoding="utf-8") as _file:
    JOB = json.load(_file)


def report(**fields: Any) -> None:
    os.write(1, f"{JOB['mark']}{json.dumps(fields)}\n".encode())


def run_node() -> None:
    report(facts=_facts())
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank)]) for rank in JOB["ranks"]]
    while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
        time.sleep(0.02)
    deadline = time.monotonic() + _AFTER_A_FAILURE
    for number, rank in zip(JOB["ranks"], ranks):
        with contextlib.suppress(subprocess.TimeoutExpired):
            if code := rank.wait(max(0, deadline - time.monotonic())):
                report(rank=number, code=code)
        rank.kill()


def run_rank(rank: int) -> None:
    local, size = JOB["ranks"].index(rank), JOB["size"]
    # In vLLM's words, by which each rank gets a log of its own.
    stamp = time.strftime("%m-%d %H:%M:%S")
    print(f"INFO {stamp} [collective.py:1] world_size={size} rank={rank} local_rank={local}")
    try:
        report(rank=rank, step="import")
        torch, dist = map(importlib.import_module, ("torch", "torch.distributed"))
        report(rank=rank, step="connect", torch=str(torch.__version__), cuda=torch.version.cuda)
        _connect(dist, rank)
        _reduce(torch, dist, rank, "cpu", None)  # vLLM needs gloo on GPUs too
        if JOB["device"] == "cuda":
            report(rank=rank, step="nccl")
            torch.cuda.set_device(local)
            _reduce(torch, dist, rank, f"cuda:{local}", dist.new_group(backend="nccl"))
            report(rank=rank, step="peers")
            report(rank=rank, peers=_peers(torch, local))
        dist.barrier()
        report(rank=rank, step="done")
        if rank == 0:
            time.sleep(0.5)  # it holds the store
    except Exception as error:
        traceback.print_exc()
        report(rank=rank, error=f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")
        os._exit(1)
    os._exit(0)  # how torch comes apart is not the question


def _connect(dist: Any, rank: int) -> None:
    patience = datetime.timedelta(seconds=JOB["patience"])
    where, options = (JOB["address"], JOB["port"]), {}
    if rank == 0:  # left to itself, the store listens on every address
        options["master_listen_fd"] = socket.create_server(where).detach()
    store = dist.TCPStore(*where, JOB["size"], rank == 0, patience, use_libuv=False, **options)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=JOB["size"], timeout=patience
    )


def _reduce(torch: Any, dist: Any, rank: int, device: str, group: Any) -> None:
    values = torch.full((_ELEMENTS,), float(rank + 1), device=device)
    dist.all_reduce(values, group=group)
    expected, got = sum(range(1, JOB["size"] + 1)), (values.min().item(), values.max().item())
    if got != (expected, expected):
        raise ValueError(f"the sum on {device} is from {got[0]} to {got[1]}, not {expected}")


def _peers(torch: Any, own: int) -> list[int]:
    """With ACS or an IOMMU in the way, a copy that the driver offers loses its data."""
    others = [index for index in range(torch.cuda.device_count()) if index != own]
    reachable = [index for index in others if torch.cuda.can_device_access_peer(own, index)]
    sent = torch.arange(_ELEMENTS, device=f"cuda:{own}")
    for index in reachable:
        if not torch.equal(sent.to(f"cuda:{index}").cpu(), sent.cpu()):
            raise ValueError(f"a copy from cuda:{own} to cuda:{index} arrives changed")
    return reachable


def _facts() -> dict[str, Any]:
    facts: dict[str, Any] = {"interfaces": _interfaces_up(), "shm_free": 0}
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir="/dev/shm"):
        status = os.statvfs("/dev/shm")
        facts["shm_free"] = status.f_bavail * status.f_frsize if status.f_blocks else None
    if JOB["device"] == "cuda":
        with contextlib.suppress(OSError):
            driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
            driver.cuDriverGetVersion(ctypes.byref(version))
            facts.update(driver_cuda=version.value, cuda_init=driver.cuInit(0))
    return facts


def _interfaces_up() -> list[str]:
    names = []
    for _, name in socket.if_nameindex():
        with socket.socket() as probe, contextlib.suppress(OSError):
            answer = fcntl.ioctl(probe, _SIOCGIFFLAGS, struct.pack("256s", name.encode()))
            names += [name] if struct.unpack_from("H", answer, 16)[0] & _IFF_UP else []
    return names


if __name__ == "__main__":
    run_rank(int(sys.argv[1])) if sys.argv[1:] else run_node()
