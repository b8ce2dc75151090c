extends: _moe.yaml
description: Decode context parallelism, in which TP ranks shard each request's KV cache.
parallel: {tp: 2, dcp: 2}
mode: [eager, graph]
variants:
  gqa:
    description: Without MLA, the two ranks that hold each KV head shard it.
    model: Qwen/Qwen2.5-1.5B-Instruct
    stand_in: tiny-dense
    parallel: {tp: 4, dcp: 2}
    mode: graph
requires: {device: cuda, gpu_memory: 12GB}
