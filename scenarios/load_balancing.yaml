extends: _moe.yaml
description: Each DP engine, or each node, has an API server, and the harness balances the load.
parallel: {dp: 2}
matrix:
  parallel.load_balancing: [external]
variants:
  hybrid:
    parallel: {dp: 4, load_balancing: hybrid}
    nodes: 2
