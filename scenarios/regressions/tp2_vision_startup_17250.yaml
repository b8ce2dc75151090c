description: A vision model with 99% of the GPUs' memory fails with a command that used to work.
model: Qwen/Qwen2.5-VL-32B-Instruct-AWQ
stand_in: tiny-dense
parallel: {tp: 2}
mode: eager
# The report states no load, and shows its error only in screenshots.
args:
  dtype: half
  max-model-len: 20000
  gpu-memory-utilization: 0.99
  max-num-seqs: 2
  limit-mm-per-prompt: image=5
  enable-auto-tool-choice: true
  tool-call-parser: llama3_json
  trust-remote-code: true
tags: [regression]
# Later releases take limit-mm-per-prompt only as JSON.
requires: {device: cuda, gpu_memory: 16GB, versions: "<0.10"}
affected: {versions: "==0.8.4", link: "https://github.com/vllm-project/vllm/issues/17250"}
