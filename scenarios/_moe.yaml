extends: _dense.yaml
model: {name: deepseek-ai/DeepSeek-V2-Lite, weights: dummy, layers: 4}
stand_in: tiny-moe
requires: {gpu_memory: 12GB}
