"""A case's GPUs while it runs: memory, utilisation, users, the driver's events and failures."""

import asyncio
import os
import re
import signal
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

from harness.analysis.checks.gpus import hardware_events
from harness.backends.agent.supervisor.gpu_watch import GpuWatch
from harness.backends.backend import FailedGpu, Quarantine
from harness.backends.host import gpus
from harness.core.compat import gpu_faults
from harness.core.errors import MachineError
from harness.core.gpus import Gpu
from harness.core.plan import NodeNeeds
from harness.core.recording.format import MANIFEST, EventKind, GpuEventFields, GpuProcessFields
from harness.core.recording.reader import Recording
from harness.run.deployment import Deployment
from harness.run.load.sender import cancel

_INTERVAL = 1.0
_XID_INTERVAL = 0.1  # an Xid has no time of its own, and must be told from a kill that follows it
_MOST_OF_ONE_EVENT = 5
BEHIND_A_TOOL = 200.0  # seconds; a supervisor answers nothing while cuda-gdb runs


class GpuMonitor:
    """Polls NVML for a deployment's GPUs, on this host or through its supervisors."""

    def __init__(self, deployment: Deployment, used: list[Gpu]) -> None:
        self._deployment, self._uuids = deployment, [gpu.uuid for gpu in used]
        self._polls: list[Callable[[], Awaitable[dict[str, Any]]]] = []
        # NVML can take long, which must not show in the load's latencies.
        self._thread = ThreadPoolExecutor(1)
        self._own: GpuWatch | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._events: list[GpuEventFields] = []
        self._unrecorded: deque[GpuEventFields] = deque()
        self._latest: dict[str, dict[str, Any]] = {}
        self._peak: dict[str, int] = {}
        self._ready = asyncio.Event()
        self._knows_processes = False
        self._other_pids: dict[str, set[int]] = {}  # by GPU: the pids that were there before vLLM
        self._ranks_in_containers: set[int] = set()  # by the host's pids

    async def __aenter__(self) -> Self:
        if self._uuids:
            described = await self._begin()
            self._deployment.recorder.amend_manifest(
                {
                    "driver_cuda": next((one.get("driver_cuda") for one in described), None),
                    "gpu_links": [link for one in described for link in one.get("links", [])],
                    "gpus_watched": [gpu for one in described for gpu in one.get("watched", [])],
                }
            )
            await self.poll()
            self._other_pids = {uuid: self._pids_on(uuid) for uuid in self._latest}
            self._tasks.append(asyncio.create_task(self._keep_polling()))
            if self._own:
                self._tasks.append(asyncio.create_task(self._keep_reading_xids(self._own)))
        return self

    async def __aexit__(self, fault: type[BaseException] | None, *_: object) -> None:
        await cancel(self._tasks)
        with suppress(MachineError, OSError):  # a GPU's failure may be why the run broke off
            if fault is not asyncio.CancelledError:
                await self.poll()
            if self._peak:
                self._deployment.record(EventKind.GPU_MEMORY, when="peak", bytes=self._peak)
        if self._own:
            await asyncio.wrap_future(self._thread.submit(self._own.close))
        self._thread.shutdown()

    @property
    def has_bad_access(self) -> bool:
        return any(event.get("xid") == gpu_faults.BAD_ACCESS for event in self._events)

    @property
    def utilisation(self) -> dict[str, int]:
        return {uuid: state["busy"] for uuid, state in self._latest.items() if "busy" in state}

    @property
    def memory(self) -> dict[str, int]:
        """The bytes in use on each GPU, without those of programs that were there before vLLM."""
        memory = {uuid: state["used"] for uuid, state in self._latest.items() if "used" in state}
        for uuid in memory:
            users, others = self._latest[uuid].get("processes", []), self._other_pids.get(uuid, ())
            memory[uuid] -= sum(used or 0 for pid, used in users if pid in others)
        return memory

    def note_ready(self) -> None:
        self._ready.set()

    async def poll(self) -> None:
        if not self._uuids:
            return
        is_ready = self._ready.is_set()
        for poll in self._polls:
            answer = await poll()
            self._unrecorded.extend(answer.get("events", []))
            self._record_events()  # first, since a program leaves its GPU after its fault
            self._latest |= answer.get("gpus", {})
        for uuid, state in self._latest.items():
            self._peak[uuid] = max(self._peak.get(uuid, 0), state.get("used", 0))
        if is_ready and not self._knows_processes:
            self._knows_processes = True
            self._deployment.record(EventKind.GPU_PROCESSES, processes=self._processes())

    async def _begin(self) -> list[dict[str, Any]]:
        deployment, nvml = self._deployment, gpus.library()
        if not deployment.plan.nodes[0].needs.host:
            with gpus.nvml_errors():
                own = self._own = GpuWatch(nvml, self._uuids)
            self._polls.append(lambda: asyncio.wrap_future(self._thread.submit(self._poll, own)))
            return [own.describe()]
        described, library = [], os.path.dirname(deployment.plan.on_nodes(nvml.__file__))
        by_gpus = {node.needs.gpu_uuids: index for index, node in enumerate(deployment.plan.nodes)}
        for uuids, node in by_gpus.items():
            described.append(await deployment.ask(node, "watch", library=library, uuids=uuids))
            if "trouble" not in described[-1]:
                self._polls.append(partial(deployment.ask, node, "poll", BEHIND_A_TOOL))
        return described

    async def _keep_polling(self) -> None:
        with suppress(MachineError, OSError):  # the deployment meets the same, and reports it
            while True:
                with suppress(TimeoutError):
                    wake = asyncio.Event() if self._knows_processes else self._ready
                    async with asyncio.timeout(_INTERVAL):
                        await wake.wait()
                await self.poll()

    async def _keep_reading_xids(self, own: GpuWatch) -> None:
        with suppress(OSError):
            while True:
                await asyncio.sleep(_XID_INTERVAL)
                read = self._thread.submit(
                    lambda: self._unrecorded.extend(cast("list[GpuEventFields]", own.xids()))
                )
                await asyncio.wrap_future(read)
                self._record_events()

    def _poll(self, own: GpuWatch) -> dict[str, Any]:
        """Polls NVML and queues its events, since it gives each only once."""
        answer = own.poll()
        self._unrecorded.extend(answer.pop("events"))
        return answer

    def _record_events(self) -> None:
        while self._unrecorded:
            event = self._unrecorded.popleft()
            if self._events.count(event) < _MOST_OF_ONE_EVENT:
                self._events.append(event)
                fields = self._with_circumstances(event) if "xid" in event else event
                self._deployment.record(EventKind.GPU_EVENT, **fields)

    def _with_circumstances(self, event: GpuEventFields) -> GpuEventFields:
        """Notes whether an Xid came during a kill, or on a GPU that another program uses.

        A killed rank can take seconds to let go of its GPU, and only then is seen to exit.
        """
        needs, pids = self._deployment.plan.nodes[0].needs, self._ranks_in_containers
        if _has_our_pids(needs):
            pids = {rank.pid for rank in self._deployment.roster.holders if not rank.has_exited}
        fields, uuid = event.copy(), event["gpu"]
        if any(map(is_being_killed, pids)):
            fields["during_kill"] = True
        if self._other_pids.get(uuid, set()) & self._pids_on(uuid):
            fields["shared"] = True
        return fields

    def _pids_on(self, uuid: str) -> set[int]:
        return {pid for pid, _ in self._latest.get(uuid, {}).get("processes", [])}

    def _processes(self) -> list[GpuProcessFields]:
        """Lists the processes on each GPU. One that is not known as a rank has no `pid`."""
        nodes, found = self._deployment.plan.nodes, list[GpuProcessFields]()
        holders, needs = self._deployment.roster.holders, nodes[0].needs
        for uuid, state in self._latest.items():
            near = holders  # on this host, a rank can stray to another node's GPU
            if not _has_our_pids(needs):
                near = [p for p in holders if uuid in nodes[p.node].needs.gpu_uuids]
            for pid, used in state.get("processes", []):
                inner = pid if needs.host or _has_our_pids(needs) else _innermost_pid(pid)
                ours = [p for p in near if p.pid == inner]
                found.append({"gpu": uuid, "bytes": used})
                if len(ours) == 1:
                    found[-1] |= {"node": ours[0].node, "pid": ours[0].pid}
                if ours and needs.image and not needs.host:
                    self._ranks_in_containers.add(pid)
        return found


def _has_our_pids(needs: NodeNeeds) -> bool:
    return not needs.host and (needs.shares_host or not needs.image)


def is_being_killed(pid: int) -> bool:
    """Whether the process has a SIGKILL pending, as it does until it is reaped."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        if found := re.search(r"^ShdPnd:\s+([0-9a-f]+)$", status, re.MULTILINE):
            return bool(int(found[1], 16) & 1 << (signal.SIGKILL - 1))
    return False


def _innermost_pid(pid: int) -> int | None:
    """Gives the pid that a process of this host has inside its container."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        if found := re.search(r"^NSpid:.*\d\s+(\d+)$", status, re.MULTILINE):
            return int(found[1])
    return None


def set_aside_failed_gpus(folder: Path, quarantine: Quarantine) -> None:
    """Quarantines each GPU that the recording shows to have failed.

    An event that names no GPU counts for all of the case's.
    """
    for launch in (Recording(file.parent) for file in folder.glob(f"**/{MANIFEST}")):
        for event, reason in hardware_events(launch):
            uuids = [gpu["uuid"] for gpu in launch.manifest["gpus"]]
            hosts = [node.get("host") for node in launch.manifest["nodes"]]
            groups = [
                (one["gpus"], [hosts[node] for node in one["nodes"]])
                for one in launch.manifest.get("servers", ())
            ]
            for own, places in groups or [(uuids, hosts)]:
                for place, uuid in enumerate(own):
                    if event.fields["gpu"] in (uuid, None):
                        host = places[place * len(places) // len(own)]
                        quarantine.add(uuid, FailedGpu(reason, host))
