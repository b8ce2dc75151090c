description: Startup fails on an invalid device ordinal once symmetric memory is the default.
model: openai/gpt-oss-120b
stand_in: tiny-moe
parallel: {tp: 2}
args: {gpu-memory-utilization: 0.95, enable-auto-tool-choice: true, tool-call-parser: openai}
timeouts: {startup: 30m}
tags: [regression]
# vLLM uses no symmetric memory on older GPUs.
requires: {gpu_memory: 48GB, compute_capability: 9.0}
affected: {versions: "==0.11.0", link: "https://github.com/vllm-project/vllm/issues/26525"}

variants:
  symm_mem_off:
    description: The same server without symmetric memory, which worked for the reporter.
    env: {VLLM_ALLREDUCE_USE_SYMM_MEM: 0}
    affected: null
