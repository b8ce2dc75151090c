extends: _moe.yaml
description: Each kind of parallelism, in each graph mode.
mode: [eager, graph, piecewise, full]
matrix:
  parallel:
    - {tp: 2}
    - {pp: 2}
    - {dp: 2}
    - {dp: 2, ep: true}
    - {dp: 2, tp: 2, ep: true}
  # Four GPUs cost the most, and the default graph mode has both kinds of graph.
  exclude:
    - {parallel: {dp: 2, tp: 2}, mode: piecewise}
    - {parallel: {dp: 2, tp: 2}, mode: full}
