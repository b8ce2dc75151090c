"""The lines by which vLLM says what it is doing."""

import re

ENGINE_CONFIG = re.compile(r"Initializing an? (?:V[01] )?LLM engine \(v[^)]*\) with config: ")
CONFIG_SETTING = re.compile(
    r"\b(tensor_parallel_size|pipeline_parallel_size|data_parallel_size|enforce_eager"
    r"|device_config)=(\w+)"
)
ARGUMENTS = re.compile(r"non-default args: ")
EP_ARGUMENT = "'enable_expert_parallel': True"
EXPERT_MAP = re.compile(r"\[EP Rank \d+/(?P<size>\d+)\] Expert parallelism is enabled")
KV_CACHE_SIZED = re.compile(r"[\w +]+ KV cache size: |# (?:GPU|cuda) blocks: ")
GRAPHS_CAPTURED = re.compile(r"Graph capturing finished in ")

RANK_ANNOUNCEMENTS = (
    re.compile(r"world_size=(?P<size>\d+) rank=(?P<rank>\d+) local_rank="),
    re.compile(r"rank (?P<rank>\d+) in world size (?P<size>\d+) is assigned as DP rank"),
)
# Only a process that holds a rank says this, whatever it calls itself.
LOADS_MODEL = re.compile(r"Starting to load model |Loading model from scratch")

GENERATED_TOKENS_METRIC = "vllm:generation_tokens_total"

# The next traceback of the process that prints this is one that the server cannot survive.
FATAL_ANNOUNCEMENT = re.compile(
    r"WorkerProc (?:hit an exception|failed to start)|Exception in worker \S+ while processing"
    r"|EngineCore (?:failed to start|hit an exception|encountered a fatal error)"
)
