description: Loading a Qwen3 MoE in AWQ fails with a KeyError on a gate weight.
# The report is of Qwen3 Coder 480B AWQ; a comment on it names this smaller model as failing alike.
model: koushd/Qwen3-235B-A22B-Instruct-2507-AWQ
stand_in: tiny-moe
# The first reporter's sizes, here on one host. The other flags are not known.
parallel: {tp: 2, pp: 2}
timeouts: {startup: 45m}
tags: [regression]
requires: {gpu_memory: 80GB}
affected: {versions: "==0.10.1.1", link: "https://github.com/vllm-project/vllm/issues/23359"}
