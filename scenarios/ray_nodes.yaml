extends: _moe.yaml
description: A private Ray cluster of two nodes, as vLLM's executor and as its DP back end.
nodes: 2
variants:
  tp2: {parallel: {tp: 2}, args: {distributed-executor-backend: ray}}
  pp2: {parallel: {pp: 2}, args: {distributed-executor-backend: ray}}
  dp2: {parallel: {dp: 2}, args: {data-parallel-backend: ray}}
