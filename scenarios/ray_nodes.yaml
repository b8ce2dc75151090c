extends: _moe.yaml
description: A private Ray cluster of two nodes, as vLLM's executor and as its DP back end.
nodes: 2
parallel: {tp: 2}
args: {distributed-executor-backend: ray}
variants:
  pp2: {parallel: {tp: 1, pp: 2}}
  dp2: {parallel: {tp: 1, dp: 2}, args: {data-parallel-backend: ray}}
