"""One bug has one signature, and another bug has another."""

from itertools import combinations

import pytest

from fixtures.logs import ACCESS, MODEL_FRAMES, crashed, started, traceback, worker_failure
from tests.support import diagnose, recorded

# Each row is one bug, as two runs or two versions print it.
BUGS = [
    (ACCESS, "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"),
    (
        "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB. GPU",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.5 GiB. GPU 1 has a total",
    ),
    (
        "RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "RuntimeError: NCCL Error 1: unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
    ),
    ("RuntimeError: NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details)",) * 2,
    (
        "RuntimeError: CUDA error: invalid device ordinal",
        "torch.AcceleratorError: CUDA error: invalid device ordinal\nOut of range?",
    ),
    ("RuntimeError: CUDA error: invalid argument",) * 2,
    (
        "RuntimeError: shape '[8, 128]' is invalid for input of size 512",
        "RuntimeError: shape '[2, -1, 64, 4]' is invalid for input of size 1024000",
    ),
    ("KeyError: 'cmpl-4fa09b1c-0'", "KeyError: 'chatcmpl-aabbccddeeff'"),
    ("KeyError: 'layers.3.gate'", "KeyError: 'layers.41.gate'"),
    ("KeyError: 'layers.3.norm'",) * 2,
    (
        "OSError: /home/a/.cache/x.so: cannot open, pid 12, at 0x7f00aa on cuda:0 (2 GiB)",
        "OSError: /srv/b/c/x.so: cannot open, pid 99871, at 0xdeadbeef on cuda:7 (512.5 MiB)",
    ),
    (
        "AttributeError: 'Config' object has no attribute 'heads'",
        "AttributeError: 'Config' object has no attribute 'heads'. Did you mean: 'head'?",
    ),
    ("AttributeError: 'Config' object has no attribute 'layers'",) * 2,
    ("vllm.a.PlanError: no plan", "vllm.v1.b.PlanError: Error in model execution: no plan"),
    ("TypeError: no kernel for fp8",) * 2,
    ("TypeError: no kernel for fp4",) * 2,
    ("AssertionError",) * 2,
    ("OSError: no way to tcp://gpu-a.example:80", "OSError: no way to tcp://10.0.0.2:29500"),
    ("OSError: node-b:29500 refused", "OSError: 10.0.0.2:80 refused"),
    ("TypeError: torch 2.9.0 is too old", "TypeError: torch 2.10.0rc1.dev5+cu128 is too old"),
]


def signature(log):
    return diagnose(log).root_cause.signature


@pytest.mark.parametrize(("first", "second"), BUGS)
def test_stable_across_ranks_pids_paths_lines_and_wording(first, second):
    frames = [*MODEL_FRAMES[1:], "torch/_ops.py:__call__", "torch/new.py:helper"]
    elsewhere = traceback(second, frames, site="/usr/lib/python3.10/dist-packages", line=912)
    assert signature(crashed(first)) == signature(
        f"(VllmWorker rank=6 pid=4) {x}" for x in elsewhere
    )


def test_different_between_bugs():
    logs = {first: crashed(first) for first, _ in BUGS}
    logs["another assertion"] = worker_failure(0, 9, "AssertionError", ["vllm/a.py:other"])
    for name in ("cpu-0.19.1-dp2-ep", "cpu-0.32.0-dp2-ep", "cpu-0.32.0-tp2-kill1"):
        logs[name] = recorded(name)
    logs["another segfault"] = recorded("cpu-0.19.1-dp2-ep").replace(b"fused_moe_impl", b"rope")
    for check in ("row < rows", "token >= 0"):
        logs[check] = [
            *started(),
            f"k.cu:1: f: block: [0], thread: [0] Assertion `{check}` failed.",
        ]
    signatures = {name: signature(log) for name, log in logs.items()}
    assert [pair for pair in combinations(logs, 2) if len({*map(signatures.get, pair)}) == 1] == []


def test_errors_without_words_differ_by_their_assertion_or_their_file():
    def bare(path, source):
        lines = traceback("AssertionError", [f"vllm/{path}:forward"])
        return signature(line.replace("return go(batch)", source) for line in lines)

    assert bare("a.py", "assert x") == bare("moved/b.py", "assert x") != bare("a.py", "assert y")
    assert bare("a.py", "raise") == bare("moved/a.py", "raise") != bare("b.py", "raise")


def test_a_shells_words_around_a_crash_are_left_out():
    forms = ["{}", "start.sh: line 3:    41 {} vllm serve m", "[1]+  {} vllm serve n"]
    logs = [[*started(), form.format("Aborted      (core dumped)")] for form in forms]
    assert len({*map(signature, logs), signature([*started(), "Aborted"])}) == 1


def test_stored_signatures_stay_valid():
    """If this has to change, so does the algorithm's version."""
    assert [signature(crashed(first)) for first, _ in BUGS[:7]] == [
        "1:d4ac52f2b7d4195c",
        "1:98f72b3f72c55699",
        "1:9f68487e12973951",
        "1:7ac0dbfec1682c71",
        "1:f5172813259edfd1",
        "1:feedcbe9777773d3",
        "1:be70fc1845edccb1",
    ]
