description: An FP8 MoE makes an illegal memory access during startup.
model: RedHatAI/Qwen3-235B-A22B-FP8-dynamic
stand_in: tiny-moe
parallel: {tp: 4}
args:
  max-model-len: 8192
  gpu-memory-utilization: 0.92
  enable-prefix-caching: false
  uvicorn-log-level: debug
  trust-remote-code: true
  disable-log-requests: true
timeouts: {startup: 45m}
tags: [regression]
# The crash is in the CUTLASS FP8 MoE kernel, which older GPUs do not run.
requires: {gpu_memory: 80GB, compute_capability: 9.0}
affected: {versions: "==0.11.0", link: "https://github.com/vllm-project/vllm/issues/26720"}
