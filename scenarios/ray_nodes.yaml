extends: _moe.yaml
description: A private Ray cluster of two nodes, as vLLM's executor and as its DP back end.
nodes: 2
args: {distributed-executor-backend: ray}
matrix:
  parallel: [{tp: 2}, {pp: 2}]
variants:
  dp2: {parallel: {dp: 2}, args: {data-parallel-backend: ray}}
