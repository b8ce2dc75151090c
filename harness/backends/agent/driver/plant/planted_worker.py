"""vLLM's own worker, with a real fault on rank 1. For `doctor --self-test`."""

from __future__ import annotations

import mmap
import os
import time
from typing import Any

FAULT, TRIGGER = os.environ["PLANTED_FAULT"], int(os.environ["PLANTED_PROMPT_TOKENS"])
_held: list[mmap.mmap] = []

if os.environ["PLANTED_DEVICE"] == "cpu":
    from vllm.v1.worker.cpu_worker import CPUWorker as Original
else:
    from vllm.v1.worker.gpu_worker import Worker as Original


class Worker(Original):  # type: ignore[misc]
    """vLLM's worker, which commits the planted fault on rank 1."""

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if self.rank == 1 and scheduler_output.total_num_scheduled_tokens == TRIGGER:
            if FAULT == "kernel":
                from planted_kernel import write_out_of_bounds

                write_out_of_bounds(in_a_graph=not self.model_config.enforce_eager)
            else:
                {"hang": planted_hang, "leak": planted_leak}[FAULT]()
        return super().execute_model(scheduler_output, *args, **kwargs)


def planted_hang() -> None:
    time.sleep(3600)


def planted_leak() -> None:
    with open(f"/dev/shm/planted-{os.getpid()}", "w+b") as file:
        file.truncate(4096)
        _held.append(mmap.mmap(file.fileno(), 4096))
