description: Several ranks must say what one rank says.
model: Qwen/Qwen3-0.6B
# GPT-2's logits lie near -200, where bfloat16 has whole numbers only.
stand_in: {name: openai-community/gpt2, dtype: float32}
args: {max-model-len: 1024}
outputs: {reference: one_rank}
matrix:
  parallel: [{tp: 2}, {pp: 2}, {dp: 2}]
variants:
  graphs:
    description: CUDA graphs must say what eager mode says.
    parallel: {tp: 2}
    mode: graph
    outputs: {reference: eager}
tags: [nightly]
requires: {gpu_memory: 8GB}
