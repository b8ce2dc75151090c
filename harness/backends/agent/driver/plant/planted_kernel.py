"""A kernel that writes far outside its tensor. Triton needs no compiler, and keeps source lines."""

import torch
import triton
import triton.language as tl

_FAR_AWAY = 1 << 40


@triton.jit
def planted_out_of_bounds(values, offset):  # type: ignore[no-untyped-def]
    tl.store(values + tl.load(offset), 1.0)


def write_out_of_bounds(in_a_graph: bool) -> None:
    """It returns at once, so the error surfaces in innocent code, as a real one does."""
    values = torch.zeros(8, device="cuda")
    offset = torch.zeros(1, dtype=torch.int64, device="cuda")
    planted_out_of_bounds[(1,)](values, offset)  # harmless, and compiles it
    if not in_a_graph:
        offset.fill_(_FAR_AWAY)
        planted_out_of_bounds[(1,)](values, offset)
        return
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        planted_out_of_bounds[(1,)](values, offset)
    offset.fill_(_FAR_AWAY)
    graph.replay()
