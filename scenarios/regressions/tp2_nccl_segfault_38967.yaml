# The reporter ran Docker on RTX 4090s. The failure may need that machine's driver too.
description: Two ranks segfault at startup, in NCCL's call of cuMemCreate.
# The model and the flags are not known; a small model is our choice.
model: Qwen/Qwen3-0.6B
stand_in: tiny-dense
parallel: {tp: 2}
tags: [regression]
requires: {device: cuda, gpu_memory: 8GB}
affected: {versions: "==0.18.0", link: "https://github.com/vllm-project/vllm/issues/38967"}
