description: Ten minutes of mixed lengths and some aborts, after which nothing has grown or stayed.
model: Qwen/Qwen3-0.6B
stand_in: tiny-dense
parallel: {tp: 2}
mode: graph
args: {max-model-len: 4096}
tags: [soak]
requires: {gpu_memory: 8GB}
load:
  - {pattern: long_prompts}    # so that the allocator has met its largest batch
  - pattern: soak
    duration: 10m
    concurrency: 32
    prompt_tokens: [16, 1024]
    output_tokens: [8, 128]
    limits: {memory_growth: 200MB}
  - {pattern: disconnect, requests: 32, output_tokens: 256}
variants:
  dp2: {parallel: {tp: 1, dp: 2}}
