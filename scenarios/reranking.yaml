description: A cross-encoder must give the same scores on several ranks and in any batch.
model: cross-encoder/ms-marco-MiniLM-L6-v2
stand_in: cross-encoder/ms-marco-MiniLM-L6-v2    # it is small enough for the CPU
load:
  - {api: score, requests: 40, prompt_tokens: [2, 256]}
  - {api: score, pattern: long_prompts, requests: 4}
outputs: {reference: one_rank}
matrix:
  parallel: [{tp: 2}, {dp: 2}]
tags: [nightly]
requires: {gpu_memory: 8GB}
