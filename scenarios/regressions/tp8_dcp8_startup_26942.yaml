description: DeepSeek-R1 does not start with decode context parallelism.
model: deepseek-ai/DeepSeek-R1
stand_in: tiny-moe
parallel: {tp: 8}
# Only the parallel sizes are known; the other flags keep their defaults.
args: {decode-context-parallel-size: 8}
timeouts: {startup: 60m}
tags: [regression]
requires: {device: cuda, gpu_memory: 141GB, compute_capability: 9.0, versions: ">=0.10.2"}
affected: {versions: "==0.11.0", link: "https://github.com/vllm-project/vllm/issues/26942"}
