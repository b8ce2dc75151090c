description: Offline DP engines answer correctly, and then a thread of engine 0 fails an assertion.
model: meta-llama/Llama-3.2-1B-Instruct
stand_in: tiny-dense
entrypoint: offline
parallel: {dp: 2, tp: 2}
mode: eager
# 200 for each DP rank. The lengths are estimated from the prompts and answers in the log.
load: {pattern: burst, requests: 400, prompt_tokens: [6, 8], output_tokens: [16, 20]}
tags: [nightly]
requires: {gpu_memory: 8GB}
affected: {versions: "==0.9.1", link: "https://github.com/vllm-project/vllm/issues/20013"}

variants:
  tp1:
    description: The same two engines with one rank each, for a machine with two GPUs.
    parallel: {tp: 1}
    requires: {gpu_memory: 12GB}
