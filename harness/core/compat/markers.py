"""The lines by which vLLM says what it is doing."""

import re

ENGINE_CONFIG = re.compile(r"Initializing an? (?:V[01] )?LLM engine \(v[^)]*\) with config: ")
CONFIG_SETTING = re.compile(
    r"\b(tensor_parallel_size|pipeline_parallel_size|data_parallel_size|enforce_eager"
    r"|decode_context_parallel_size|device_config)=(\d+|True|False|[a-z]+)\b(?!\()"
)
CONFIG_GRAPH_MODE = re.compile(r"'cudagraph_mode': <CUDAGraphMode\.(NONE|PIECEWISE|FULL\w*):")
ARGUMENTS = re.compile(r"non-default args: ")
EP_ARGUMENT = "'enable_expert_parallel': True"
EXPERT_MAP = re.compile(r"\[EP Rank \d+/(?P<size>\d{1,5})\] Expert parallelism is enabled")
# Before 0.18 the engine's configuration lacks the DCP size.
DCP_KV_CACHE = re.compile(r"Multiplying the GPU KV cache size by .{0,80}dcp_world_size (\d{1,5})")
ALL2ALL_MANAGER = re.compile(r"Using ([\w -]{1,60}?) (?:all2all |(?<=all2allv ))manager\.")
RAY_DP_BACKEND = re.compile(r"Starting ray-based data parallel backend")
MEMORY_PROFILED = re.compile(
    r"Available KV cache memory: |Initial free memory .{1,200} and skipped memory profiling"
)
KV_CACHE_SIZED = re.compile(r"[\w +]+ KV cache size: |# (?:GPU|cuda) blocks: ")
GRAPHS_SKIPPED = re.compile(r"Skipping (?:encoder and decoder )?CUDA graph capture")
GRAPH_MODE_CHANGED = re.compile(r"; setting cudagraph_mode=(NONE|PIECEWISE|FULL\w*)")
GRAPHS_CAPTURED = re.compile(r"Graph capturing finished in ")
GRAPH_KIND = re.compile(r"Capturing CUDA graphs \((?:[\w -]+, )?(PIECEWISE|FULL)\)")
ENGINE_UP = re.compile(r"init engine \(profile, create kv cache|# GPU blocks: ")
WEIGHTS_RELOADED = re.compile(r"Reloading and processing weights took ")
# What a rank gives back when it sleeps. Of the KV cache's lines, the first that a log has counts.
WEIGHTS_GIB = re.compile(r"Model loading took (\d+(?:\.\d+)?) GiB")
KV_CACHE_GIB = (
    re.compile(r"Extended KV cache to \d+ blocks \((\d+(?:\.\d+)?) GiB"),
    re.compile(r"reserved (\d+(?:\.\d+)?) GiB memory for KV Cache"),
    re.compile(r"Available KV cache memory: (\d+(?:\.\d+)?) GiB"),
)
REJECTED_WHILE_PAUSED = re.compile(r"Generation is paused\. Please retry")  # in an answer

RANK_ANNOUNCEMENTS = (
    re.compile(
        r"(?:Adjusting )?world_size=(?P<size>[1-9]\d{0,4}) rank=(?P<rank>\d{1,5}) "
        r"(?:local_rank=(?P<local>\d{1,5}))?"
    ),
    re.compile(r"rank (?P<rank>\d{1,5}) in world size (?P<size>[1-9]\d{0,4}) is assigned as DP"),
)
# Any process that imports vLLM may say this, such as a trainer's.
AT_IMPORT = re.compile(r"Automatically detected platform |LoRA dynamic loading & unloading is en")
# Only a process that holds a rank says this, whatever it calls itself.
LOADS_MODEL = re.compile(r"Starting to load model |Loading model (?:from scratch|weights took)")

THROUGHPUT = re.compile(
    r"(?:Engine (?P<engine>\d+): )?Avg prompt throughput: (?P<prompt>[\d.]+) tokens/s, "
    r"Avg generation throughput: (?P<generated>[\d.]+) tokens/s, Running: (?P<running>\d+)"
    r"(?: reqs, Waiting: (?P<waiting>\d+))?"
)
GENERATED_TOKENS_METRIC = "vllm:generation_tokens_total"
PROMPT_TOKENS_METRIC = "vllm:prompt_tokens_total"  # the only tokens that a pooling model has
DRAFTED_TOKENS_METRIC = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED_TOKENS_METRIC = "vllm:spec_decode_num_accepted_tokens_total"
RUNNING_REQUESTS_METRIC = "vllm:num_requests_running"
PREEMPTIONS_METRIC = "vllm:num_preemptions_total"
WAITING_REQUESTS_METRIC = "vllm:num_requests_waiting"
KV_CACHE_USAGE = "vllm:kv_cache_usage_perc"  # from 0 to 1; from vLLM 0.9.2
FINISHED_REQUESTS_METRIC = "vllm:request_success_total"  # by `finished_reason`, also `error`
PROMPT_TOKEN_SOURCES_METRIC = "vllm:prompt_tokens_by_source_total"
FIRST_TOKENS = "vllm:time_to_first_token_seconds_count"  # one for each prompt that is counted
FAILED_TRANSFERS = "vllm:nixl_num_failed_transfers_total"
FAILED_NOTIFICATIONS = "vllm:nixl_num_failed_notifications_total"
EXPIRED_TRANSFERS = "vllm:nixl_num_kv_expired_reqs_total"
CORRUPTED_REQUESTS = "vllm:corrupted_requests_total"  # only with VLLM_COMPUTE_NANS_IN_LOGITS
HTTP_RESPONSES = "http_requests_total"  # prometheus-fastapi-instrumentator's, from vLLM 0.8.3


def tokens_metric(pooling_api: str | None) -> str:
    """Names the counter that shows a server's work."""
    return PROMPT_TOKENS_METRIC if pooling_api else GENERATED_TOKENS_METRIC


# The next traceback of the process that prints this is one that the server cannot survive.
FATAL_ANNOUNCEMENT = re.compile(
    r"WorkerProc (?:hit an exception|failed)|RayWorkerProc failed"
    r"|Exception in worker \S+ while processing"
    r"|EngineCore (?:failed to start|hit an exception|encountered a fatal error)"
    r"|Error executing method \S+ This might cause deadlock|Engine background task failed"
    r"|Exception raised in creation task"
)
# One process repeats another's error, without its type or its stack.
RELAY = re.compile(
    r"(?:RuntimeError: )?(?:Worker failed with error '(?!',)|Call to \w+ method failed: )"
    r"(?P<error>.*?)(?:', please check the stack trace.*)?$"
)

# Lines that give the version and the parallel sizes.
SETTINGS_DUMP = re.compile(r"LLM engine \(v|non-default args: |args: Namespace\(")
PARALLEL_SIZE = re.compile(r"\b(tensor|pipeline|data)_parallel_size'?[=:] ?([1-9]\d{0,3})\b")
VERSION = re.compile(r"(?:LLM engine \(v|server version |█ +version )(\d[\w.+]{0,60})")

# Other builds mention ROCm too, when they look for their platform.
ROCM = re.compile(
    r"detected platform rocm|\(v[\w.+]{1,60}rocm|\bHIP (?:error|out of memory|kernel)|\bhipError"
    r"|HIPBLAS_STATUS_|HSA_STATUS_|Memory access fault by GPU|\bRCCL (?:[Ee]rror|version)"
    r"|/opt/rocm|\.hip:\d"
)

# What a stack, given as lines of `path:function`, says about its process.
RUNS_MODEL = re.compile(r"worker/\w*(?:worker|model_runner)\w*\.py:|model_executor/\S*:forward")
DRIVES_OWN_WORKER = re.compile(r"uniproc_executor\.py:|/gpu_executor\.py:")
V0_DRIVER = re.compile(r"vllm/engine/(?:async_)?llm_engine\.py:")
STARTING = re.compile(
    r":(?:_?init_(?:device|executor|workers\w*|app_state)|load_model|load_weights|profile_run"
    r"|determine_(?:available_memory|num_available_blocks)|_initialize_kv_caches|capture_model"
    r"|initialize_(?:from_config|cache|model_parallel)|(?:compile_or_)?_?warm_up_model"
    r"|from_(?:engine_args|vllm_config)|create_engine_config|wait_for_engine_startup"
    r"|(?:setup_server|create_server_socket|init_worker\w*|init_distributed_environment))$"
    r"|(?:core|llm|llm_engine|multiproc_executor)\.py:__init__$|vllm/__init__\.py:<module>$"
    r"|cli/main\.py:<module>$",
    re.MULTILINE,
)
SERVING = re.compile(
    r":(?:run_busy_loop|_?run_engine(?:_loop)?|engine_step|step(?:_async|_with_batch_queue)?"
    r"|execute_model(?:_async|_ray)?|sample_tokens|execute_dummy_batch|generate|output_handler"
    r"|start_worker_execution_loop|create_(?:chat_)?completion|run_asgi|process_\w+_sockets?)$",
    re.MULTILINE,
)
