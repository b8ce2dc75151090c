extends: _moe.yaml
description: Tensor, pipeline and data parallelism, in each graph mode.
mode: [eager, graph, piecewise, full]
matrix:
  parallel: [{tp: 2}, {pp: 2}, {dp: 2}]
