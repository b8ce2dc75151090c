description: Sleep must free each GPU's memory, and the server must wake up as it was.
model: Qwen/Qwen3-0.6B
stand_in: openai-community/gpt2
args: {max-model-len: 1024}
load:
  - {requests: 8, before: [sleep: 1, wake_up]}
  - requests: 8
    output_tokens: 256
    during: [sleep: 2, wake_up: weights, reload_weights, wake_up]
matrix:
  parallel: [{tp: 2}, {dp: 2}]
tags: [nightly]
requires: {device: cuda, gpu_memory: 8GB}
