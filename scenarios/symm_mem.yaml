extends: dp2_ep.yaml
description: The same engines with the symmetric-memory all-reduce, which 0.10.2 leaves off.
mode: graph
env: {VLLM_ALLREDUCE_USE_SYMM_MEM: 1}
requires: {device: cuda, compute_capability: 9.0, versions: ">=0.10.2"}
known_failure: []
variants: null
tags: [nightly]
