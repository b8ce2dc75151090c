extends: _dense.yaml
description: KV that was offloaded to the host's memory is loaded back, and gives the same answers.
args: {kv-offloading-size: 2}    # GiB
load: {pattern: offload, requests: 4, prompt_tokens: [1000, 2000]}
matrix:
  parallel: [{tp: 2}, {dp: 2}]
requires: {device: cuda, gpu_memory: 8GB}
