description: Twenty requests at once cause an illegal memory access on rank 0 of four.
# The report says Llama 3.1 70B AWQ, without a hub id; this is the usual one.
model: hugging-quants/Meta-Llama-3.1-70B-Instruct-AWQ-INT4
stand_in: tiny-dense
parallel: {tp: 4}
args: {max-model-len: 4096, gpu-memory-utilization: 0.8, distributed-executor-backend: mp}
# The length of the answers is our choice.
load: {pattern: burst, requests: 20, prompt_tokens: 1000, output_tokens: 64}
timeouts: {startup: 30m}
tags: [nightly]
requires: {gpu_memory: 24GB}
# The report names the two ends, and none of the releases between them.
affected: {versions: ">=0.6.1.post2,<=0.7.2", link: "https://github.com/vllm-project/vllm/issues/12307"}
