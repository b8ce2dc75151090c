# The reporter ran the CUDA 13 image on two RTX Pro 6000s. No load is known.
description: gpt-oss-120b with an Eagle3 draft model hangs.
model: openai/gpt-oss-120b
stand_in: tiny-moe
parallel: {tp: 2}
# Of the flags, only Eagle3 is known; the draft model and its three tokens are our choice.
args:
  speculative-config: {method: eagle3, model: nvidia/gpt-oss-120b-Eagle3, num_speculative_tokens: 3}
env:
  OMP_NUM_THREADS: 16
  NCCL_DMABUF_ENABLE: 1
  NCCL_P2P_LEVEL: PCI
  NCCL_IGNORE_CPU_AFFINITY: 1
  VLLM_LOGGING_LEVEL: DEBUG
timeouts: {startup: 30m}
tags: [regression]
requires: {device: cuda, gpu_memory: 48GB}
affected: {versions: "==0.15.0", link: "https://github.com/vllm-project/vllm/issues/33369"}
