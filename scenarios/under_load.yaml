description: A busy server must say what it says when idle.
model: Qwen/Qwen3-0.6B
stand_in: {name: openai-community/gpt2, dtype: float32}
args: {max-model-len: 1024}
load:
  - {pattern: sweep, sizes: [2, 3, 9], prompt_tokens: 16}    # light, with padded graphs
  - {pattern: burst, requests: 48, prompt_tokens: [16, 256], output_tokens: [8, 48]}
outputs: {under_load: fail}
matrix:
  parallel: [{tp: 2}, {dp: 2}]
variants:
  preemption:
    description: The KV cache holds a third of the load, so requests are preempted and recomputed.
    parallel: {tp: 2}
    args: {max-model-len: 512, block-size: 32, num-gpu-blocks-override: 24}
    load: {pattern: burst, requests: 16, prompt_tokens: 30, output_tokens: 96}
    outputs: {tokens: 96}
  experts:
    description: Tokens of many requests are routed to the experts of two engines.
    model: ibm-granite/granite-3.1-1b-a400m-instruct
    stand_in: tiny-moe
    parallel: {dp: 2, ep: true}
tags: [nightly]
requires: {gpu_memory: 8GB}
