extends: dp2_ep.yaml
description: Experts shared over DP ranks, and over DP and TP ranks, in each graph mode.
model: {name: deepseek-ai/DeepSeek-V2-Lite, weights: dummy, layers: 4}
mode: [eager, graph, piecewise, full]
matrix:
  parallel.tp: [1, 2]
  # Four GPUs cost the most, and the default mode has both kinds of graph.
  exclude: [{parallel.tp: 2, mode: piecewise}, {parallel.tp: 2, mode: full}]
variants: null
affected: null
tags: [nightly]
requires: {gpu_memory: 12GB}
