description: With CUDA graphs, long prompts give repeated text and parallel requests crash.
model: hugging-quants/Meta-Llama-3.1-70B-Instruct-AWQ-INT4
stand_in: tiny-dense
parallel: {tp: 4}
args: {gpu-memory-utilization: 0.9, max-model-len: 32768}
# The report says 6,000 tokens and up, and several requests; the other numbers are our choice.
load: {pattern: burst, requests: 8, prompt_tokens: [6000, 12000], output_tokens: 64}
outputs: {reference: eager, padding: 10000}
timeouts: {startup: 30m}
tags: [regression]
requires: {gpu_memory: 24GB}
affected: {versions: "==0.6.3", link: "https://github.com/vllm-project/vllm/issues/9417"}

variants:
  control:
    description: The same load in eager mode, which worked for the reporter.
    mode: eager
    outputs: false
    affected: null
