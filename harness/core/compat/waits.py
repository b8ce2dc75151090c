"""The frames in which a rank waits for others or compiles, and in which ranks first connect."""

import re

_CONNECTS = (
    r"init_process_group|new_group|_new_process_group_helper|_create_c10d_store|ncclCommInitRank"
    r"|ncclGetUniqueId|init_distributed_environment|initialize_model_parallel"
    r"|stateless_init_\w+|init_gloo_process_group"
)
CONNECTING = re.compile(rf"\b(?:{_CONNECTS})\b|pynccl\.py.*__init__|ProcessGroup(?:Gloo|NCCL)\(")
# These three match a frame as `function (file)`, and the first from the outside decides.
FOR_WORK = re.compile(r"(?:\w+\.)?(?:dequeue|_process_input_queue) ")
# What a wait for work calls is no work, unless it matches this.
AT_WORK = re.compile(r".* \(\S*vllm/(?!distributed/|utils|logg)")
FOR_PEERS = re.compile(
    rf"(?:\w+\.)?(?:{_CONNECTS}|\w*(?:all_?reduce|all_gatherv?|reduce_scatterv?|all_to_all)\w*"
    r"|broadcast\w*|\w*barrier|gather|i?(?:send|recv)\w*|wait_until_ready|acquire_write)"
    r" \(\S*distributed/|c10d::Work::wait "
)
FOR_THE_GPU = re.compile(
    r"(?:\w+\.)?synchronize \(\S*torch/|cu(?:da)?(?:Stream|Event|Ctx|Device)Synchronize"
    r"|cudaMemcpy"
)
# Not all of inductor, dynamo or Triton: compiled code runs under their frames too, and can hang.
COMPILING = re.compile(
    r"\S*(?:compile|codegen)\w* "
    r"\(.*_inductor/(?:compile_fx|graph|runtime/triton_heuristics)\w*\.py"
    r"|\S+ \(.*_inductor/(?:codegen/|fx_passes/"
    r"|(?:codecache|cpp_builder|cpu_vec_isa|async_compile|scheduler|lowering)\.py)"
    r"|(?:_compile|_?compile_inner) \(.*_dynamo/convert_frame\.py"
    r"|(?:compile|make_\w+|_build|compile_module_from_\w+) "
    r"\(.*triton/(?:compiler|backends|runtime/build)"
    r"|(?:_bench|benchmark) \(.*triton/runtime/autotuner\.py"
    r"|(?:build\w*|run_ninja) \(.*flashinfer/jit/"
    r"|(?:_jit_compile|_run_ninja_build) \(.*cpp_extension\.py"
    r"|(?:_?compile\w*|generate_mlir|lower) \(.*(?:cutlass/base_dsl|tilelang)/"
)
# This one matches a command line.
COMPILER = re.compile(
    r"(?:\S*/)?(?:[\w.]+-)*(?P<name>nvcc|cicc|ptxas|cudafe\+\+|fatbinary|nvlink|hipcc|ninja|cc1(?:plus)?"
    r"|gcc|[gc]\+\+|cc|clang(?:\+\+)?|lto1|ld|as)(?:-[\d.]+)?(?: |$)"
    r"|\S*python\S* \S*_inductor/(?P<pool>compile_worker)/"
)
