description: Eight engines that share their experts hang after a few hundred requests.
model: nvidia/Qwen3.5-397B-A17B-NVFP4
stand_in: tiny-moe
parallel: {dp: 8, ep: true}
# The flags, lengths and concurrency are from a comment that reproduces it on the same cluster.
args:
  language-model-only: true
  reasoning-parser: qwen3
  stream-interval: 100
  gdn-prefill-backend: flashinfer
load: {pattern: concurrency, requests: 1024, concurrency: 128, prompt_tokens: 8192, output_tokens: 1}
timeouts: {startup: 60m}
tags: [regression]
requires: {device: cuda, gpu_memory: 80GB, compute_capability: 10.0}
# It came with FlashInfer 0.6.8, in vLLM's pull request 39959.
affected: {versions: "==0.20.1", link: "https://github.com/vllm-project/vllm/issues/42186"}
