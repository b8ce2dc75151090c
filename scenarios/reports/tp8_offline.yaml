# The first reporter had patched vLLM's model runner; others saw the failure without a patch.
description: An offline TP8 job dies, and the surviving ranks flood the log with TCPStore errors.
model: meta-llama/Llama-3.3-70B-Instruct
stand_in: tiny-dense
entrypoint: offline
parallel: {tp: 8}
mode: eager
args:
  disable-custom-all-reduce: true
  enable-chunked-prefill: true
  max-num-batched-tokens: 2048
  enable-prefix-caching: false
# The prompts are known only to be long; ours take two chunks each.
load: {pattern: burst, requests: 3, prompt_tokens: 4096, output_tokens: 100}
timeouts: {startup: 30m}
tags: [nightly]
requires: {gpu_memory: 40GB}
affected: {versions: "==0.9.1", link: "https://github.com/vllm-project/vllm/issues/19415"}
