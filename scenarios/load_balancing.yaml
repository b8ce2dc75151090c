extends: _moe.yaml
description: Each DP engine has an API server of its own, and the harness balances the load.
parallel: {dp: 2, load_balancing: external}
variants:
  hybrid:
    description: Each of two nodes balances the load of its own two engines.
    parallel: {dp: 4, load_balancing: hybrid}
    nodes: 2
