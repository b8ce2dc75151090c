description: Under load, several ranks must score on GSM8K as one rank does.
model: Qwen/Qwen3-0.6B
stand_in: tiny-dense    # which cannot be scored, so the case is skipped
args: {max-model-len: 4096}
# The task, the metric and the margin of vLLM's own gates: 5-shot, on all 1,319 questions.
accuracy:
  task: gsm8k
  metric: exact_match,strict-match
  concurrency: 100
  reference: one_rank
  max_drop: 0.03
matrix:
  parallel: [{tp: 2}, {dp: 2}]
tags: [nightly]
requires: {gpu_memory: 8GB}
