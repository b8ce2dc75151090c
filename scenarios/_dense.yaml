model: Qwen/Qwen3-0.6B
stand_in: tiny-dense
args: {max-model-len: 4096}
load: {pattern: burst, requests: 20, prompt_tokens: 256, output_tokens: 32}
tags: [nightly]
requires: {gpu_memory: 8GB}
