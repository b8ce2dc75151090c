extends: _dense.yaml
description: The layers of a 72B model at their real width, without its download.
model: {name: Qwen/Qwen2.5-72B-Instruct, weights: dummy, layers: 2}
parallel: {tp: 2}
requires: {gpu_memory: 16GB}
