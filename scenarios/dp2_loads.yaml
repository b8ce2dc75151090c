description: Every generated load pattern in turn, against two engines that must keep in step.
model: deepseek-ai/DeepSeek-V2-Lite
stand_in: tiny-moe
parallel: {dp: 2}
mode: [eager, graph]
args: {max-model-len: 4096}
tags: [nightly]
requires: {gpu_memory: 24GB}
load:
  - {pattern: burst, prompt_tokens: [16, 256], output_tokens: [4, 32]}
  - {pattern: concurrency, requests: 16, concurrency: 4, api: chat}
  - {pattern: poisson, requests: 16, rate: 8, stream: false}
  - {pattern: ramp, requests: 16, rate: 16, sampling: {temperature: 0.8, top_p: 0.9}}
  - {pattern: soak, duration: 5s}
  - {pattern: waves, waves: 3, idle: 2s}
  - {pattern: one_rank, dp_rank: 1}
  - {pattern: sweep, output_tokens: 4}
  - {pattern: long_prompts, requests: 2}
  - {pattern: shared_prefix}
  - {pattern: disconnect, output_tokens: 64}
