extends: _moe.yaml
description: The back ends that carry tokens between experts.
parallel: {dp: 2, ep: true}
matrix:
  args.all2all-backend: [naive]
requires: {device: cuda, versions: ">=0.10.2"}
variants:
  allgather_reducescatter:
    args: {all2all-backend: allgather_reducescatter}
    requires: {versions: ">=0.11"}
  # The kernels of these three are built for Hopper and later.
  pplx:
    args: {all2all-backend: pplx}
    requires: {compute_capability: 9.0}
  deepep_high_throughput:
    description: This runs in eager mode, since vLLM has no CUDA graphs with it.
    args: {all2all-backend: deepep_high_throughput}
    requires: {compute_capability: 9.0}
  deepep_low_latency:
    args: {all2all-backend: deepep_low_latency}
    requires: {compute_capability: 9.0}
