"""A rank that compiles is no hang, within a bound."""

import pytest

from harness.run.evidence.hangs import sign_of_compiling
from tests.support import cause, events, judge_again

pytestmark = pytest.mark.usefixtures("_short_waits")
TP2 = {"parallel": {"tp": 2}}
COMPILED_CODE = [
    "run (torch/_inductor/runtime/triton_heuristics.py)",
    "call (torchinductor_root/ab/cab.py)",
    "run (torch/_inductor/utils.py)",
    "run (torch/_inductor/compile_fx.py)",
    "__call__ (torch/_inductor/output_code.py)",
    "runtime_wrapper (torch/_functorch/_aot_autograd/runtime_wrappers.py)",
    "compile_wrapper (torch/_dynamo/eval_frame.py)",
    "__call__ (vllm/compilation/decorators.py)",
    "run (triton/runtime/jit.py)",
    "__call__ (triton/backends/nvidia/driver.py)",
]


def process(*frames, program="VLLM::Worker_TP0", state="R"):
    parts = (frame.removesuffix(")").split(" (") for frame in frames)
    return {"program": program, "state": state, "threads": [{"frames": [[*p, 1] for p in parts]}]}


@pytest.mark.parametrize(
    "frame",
    [
        "_compile_fx_inner (torch/_inductor/compile_fx.py)",
        "_run_compile_cmd (torch/_inductor/cpp_builder.py)",
        "_compile (torch/_dynamo/convert_frame.py)",
        "compile (triton/compiler/compiler.py)",
        "_bench (triton/runtime/autotuner.py)",
        "run_ninja (flashinfer/jit/cpp_ext.py)",
        "generate_mlir (cutlass/base_dsl/dsl.py)",
    ],
)
def test_a_stack_in_a_compiler_is_work(frame):
    compiling = process("wait (subprocess.py)", frame, *COMPILED_CODE)
    assert frame[:-1] in sign_of_compiling(compiling, is_busy=True, may_sleep=False)
    assert sign_of_compiling(compiling, is_busy=False, may_sleep=True)
    assert not sign_of_compiling(compiling, is_busy=False, may_sleep=False)
    assert not sign_of_compiling(compiling | {"state": "T"}, is_busy=True, may_sleep=True)


@pytest.mark.parametrize(
    "frames",
    [
        COMPILED_CODE,
        ["all_reduce (vllm/distributed/device_communicators/pynccl.py)", *COMPILED_CODE],
        ["synchronize (torch/cuda/__init__.py)", "_bench (triton/runtime/autotuner.py)"],
    ],
)
def test_spinning_in_compiled_code_is_not(frames):
    assert not sign_of_compiling(process(*frames), is_busy=True, may_sleep=True)


@pytest.mark.parametrize(
    ("program", "is_compiler"),
    [
        ("/usr/lib/gcc/x86_64-linux-gnu/12/cc1plus -quiet a.cpp", True),
        ("x86_64-conda-linux-gnu-g++ a.cpp", True),
        ("cicc --c++17", True),
        ("/env/bin/python3 /env/torch/_inductor/compile_worker/__main__.py --workers=8", True),
        ("/env/bin/python /env/bin/vllm serve /models/gcc --as cc", False),
        ("ray::RayWorkerWrapper.execute_method", False),
    ],
)
def test_a_compiler_counts_only_while_it_uses_a_cpu(program, is_compiler):
    found = process(program=program)
    assert bool(sign_of_compiling(found, is_busy=True, may_sleep=True)) == is_compiler
    assert not sign_of_compiling(found, is_busy=False, may_sleep=True)


@pytest.mark.slow
def test_a_compilation_may_outlast_the_stall_timeout(bench):
    attempt = bench.run("compile:1:load", timeouts={"stall": 3}, **TP2)
    assert attempt.verdict.outcome == "passed"
    (note,) = attempt.verdict.evidence_notes
    assert "over 3 s (timeouts.stall) while it compiled: a stack was in compile_fx_inner" in note
    assert judge_again(attempt.folder) == attempt.verdict


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "seconds"), [("compile-for-ever", 8), ("spin", 3)])
def test_a_hang_that_keeps_a_cpu_busy_is_still_found(bench, fault, seconds):
    timeouts = {"stall": 3, "startup": 8, "shutdown": 0.5}
    attempt = bench.run(f"{fault}:1:load", timeouts=timeouts, **TP2)
    given_up = events(attempt.folder, "gave-up")[0]
    assert (given_up["stage"], given_up["seconds"]) == ("load", seconds)
    # Other tests may have starved it.
    assert cause(attempt)[0] in ("hang", "machine")
    assert "no token came" in attempt.verdict.root_cause.message
