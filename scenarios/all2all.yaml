extends: _moe.yaml
description: The back ends that carry tokens between experts.
parallel: {dp: 2, ep: true}
matrix:
  args.all2all-backend:
    [allgather_reducescatter, naive, pplx, deepep_high_throughput, deepep_low_latency]
requires: {device: cuda, versions: ">=0.10.2"}
