description: A 32B model that fitted four 24 GB GPUs runs out of memory once V1 is the default.
model: Qwen/Qwen2.5-32B-Instruct
stand_in: tiny-dense
parallel: {tp: 4}
timeouts: {startup: 30m}
tags: [regression]
# The reporter had RTX 4090s. Larger GPUs may hide the failure.
requires: {gpu_memory: 24GB}
affected: {versions: "==0.8.0", link: "https://github.com/vllm-project/vllm/issues/15092"}
