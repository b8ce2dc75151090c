# yaml-language-server: $schema=scenario.schema.json
#
# A scenario: one way to run vLLM, and the load that it has to survive. Each file in this folder is
# one, under the file's name. Only `model` is required.
description: One rank, which runs on any machine.

model: Qwen/Qwen3-0.6B # a hub id or a folder
stand_in: tiny-dense # generated, and used on the CPU or with --tiny; tiny-moe has experts

parallel: {dp: 1, tp: 1} # takes dp x tp GPUs; add `ep: true` for expert parallelism
mode: eager # [eager, graph] makes two cases; graph needs a GPU

args: {max-model-len: 2048} # the flags of `vllm serve`
load: {pattern: burst, requests: 8, prompt_tokens: 128, output_tokens: 16}

# env: {NCCL_DEBUG: WARN}
# shutdown: {when: load} # stop the server while it is busy
# timeouts: {startup: 15m, stall: 60s, shutdown: 60s}
# tags: [smoke] # for `pytest -m smoke`
