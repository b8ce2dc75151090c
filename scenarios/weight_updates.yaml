description: An RL trainer's steps under load. The server must then say what it said before.
model: Qwen/Qwen3-0.6B
stand_in: {name: openai-community/gpt2, dtype: float32}
args: {max-model-len: 1024}
load:
  - {requests: 8, output_tokens: 128, during: [pause: keep, reload_weights, resume]}
  - {requests: 8, output_tokens: 128, during: [pause: abort, reload_weights, resume]}
  - {requests: 8, output_tokens: 128, during: [pause: wait, resume]}
  - {requests: 8, output_tokens: 128, during: [reset_prefix_cache]}
matrix:
  parallel: [{tp: 2}, {dp: 2}]
tags: [nightly]
requires: {gpu_memory: 8GB}
