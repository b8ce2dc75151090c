"""A case's GPUs through NVML. The harness uses this for its own host, and a cluster's node for
itself. Whatever a GPU or its driver does not support is left out."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

_MOST_EVENTS = 100  # of one poll; a failing GPU can report without end
_PATHS = {0: "board", 10: "switch", 20: "switches", 30: "host bridge", 40: "NUMA node"}


class GpuWatch:
    """Reads the state of a case's GPUs, and their Xid errors, through NVML."""

    def __init__(self, nvml: Any, uuids: list[str]) -> None:
        nvml.nvmlInit()
        self._nvml = nvml
        self._handles = {uuid: nvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids}
        self._lost: set[str] = set()
        self._events: Any = None
        self._watched: list[str] = []
        for uuid, handle in self._handles.items():
            with self._if_supported(uuid):
                self._events = self._events or nvml.nvmlEventSetCreate()
                nvml.nvmlDeviceRegisterEvents(
                    handle, nvml.nvmlEventTypeXidCriticalError, self._events
                )
                self._watched.append(uuid)
        self._ecc = self._ecc_counts()

    def describe(self) -> dict[str, Any]:
        nvml, links, cuda = self._nvml, [], None
        with contextlib.suppress(nvml.NVMLError):
            version = nvml.nvmlSystemGetCudaDriverVersion()
            cuda = f"{version // 1000}.{version % 1000 // 10}"
        for (one, first), (other, second) in itertools.combinations(self._handles.items(), 2):
            link: dict[str, Any] = {"gpus": [one, other]}
            with contextlib.suppress(nvml.NVMLError):
                level = nvml.nvmlDeviceGetTopologyCommonAncestor(first, second)
                link["pcie"] = _PATHS.get(level, "system")
            with contextlib.suppress(nvml.NVMLError):
                status = nvml.nvmlDeviceGetP2PStatus(first, second, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
                link["nvlink"] = status == nvml.NVML_P2P_STATUS_OK
            links.append(link)
        return {"driver_cuda": cuda, "links": links, "watched": self._watched}

    def poll(self) -> dict[str, Any]:
        """The `gpus` as they are now, with the host's pids, and the `events` since the last."""
        nvml, lost_before = self._nvml, set(self._lost)
        gpus: dict[str, dict[str, Any]] = {uuid: {} for uuid in self._handles}
        for uuid, handle in self._handles.items():
            with self._if_supported(uuid):
                gpus[uuid]["used"] = nvml.nvmlDeviceGetMemoryInfo(handle).used
            with self._if_supported(uuid):
                gpus[uuid]["busy"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
            with self._if_supported(uuid):
                running = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
                gpus[uuid]["processes"] = [[p.pid, p.usedGpuMemory] for p in running]
        events, before = self.xids(), self._ecc
        self._ecc = {**before, **self._ecc_counts()}
        events += [
            {"gpu": uuid, "ecc": kind, "count": count - before[uuid, kind]}
            for (uuid, kind), count in self._ecc.items()
            if count > before.get((uuid, kind), count)
        ]
        events += [{"gpu": uuid, "lost": True} for uuid in sorted(self._lost - lost_before)]
        return {"gpus": gpus, "events": events}

    def close(self) -> None:
        with contextlib.suppress(self._nvml.NVMLError):
            if self._events:
                self._nvml.nvmlEventSetFree(self._events)
        with contextlib.suppress(self._nvml.NVMLError):
            self._nvml.nvmlShutdown()

    def xids(self) -> list[dict[str, Any]]:
        """Returns the Xid errors since the last call or poll, at far less cost than a poll."""
        nvml, events = self._nvml, []
        with contextlib.suppress(nvml.NVMLError):  # that the queue is empty comes as a timeout
            for _ in range(_MOST_EVENTS if self._watched else 0):
                event = nvml.nvmlEventSetWait_v2(self._events, 0)
                uuid = self._watched[0] if len(self._watched) == 1 else None
                with contextlib.suppress(nvml.NVMLError):
                    uuid = nvml.nvmlDeviceGetUUID(event.device)
                events.append({"gpu": uuid, "xid": event.eventData})
        return events

    def _ecc_counts(self) -> dict[tuple[str, str], int]:
        nvml, counts = self._nvml, {}
        kinds = {
            "corrected": nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
            "uncorrected": nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        }
        for (uuid, handle), kind in itertools.product(self._handles.items(), kinds):
            with self._if_supported(uuid):
                counts[uuid, kind] = nvml.nvmlDeviceGetTotalEccErrors(
                    handle, kinds[kind], nvml.NVML_VOLATILE_ECC
                )
        return counts

    @contextlib.contextmanager
    def _if_supported(self, uuid: str) -> Iterator[None]:
        try:
            yield
        except self._nvml.NVMLError as error:
            if error.value == self._nvml.NVML_ERROR_GPU_IS_LOST:
                self._lost.add(uuid)
