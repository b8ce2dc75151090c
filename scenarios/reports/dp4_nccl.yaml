# Only a log is known, of about 0.12. It shows no flags and no load.
description: Four DP engines all fail to set up NCCL.
# The log shows only that the model is a Llama; this one is our choice.
model: meta-llama/Llama-3.2-1B-Instruct
stand_in: tiny-dense
parallel: {dp: 4}
env: {VLLM_LOGGING_LEVEL: DEBUG}
tags: [nightly]
requires: {gpu_memory: 12GB}
