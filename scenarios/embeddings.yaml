description: An embedding model must give the same vectors on several ranks and in any batch.
model: intfloat/e5-small-v2
stand_in: intfloat/e5-small-v2    # it is small enough for the CPU
load:
  - {api: embeddings, requests: 40, prompt_tokens: [1, 256]}
  - {api: embeddings, pattern: long_prompts, requests: 4}
outputs: {reference: one_rank}
matrix:
  parallel: [{tp: 2}, {dp: 2}]
variants:
  decoder:
    description: The same for a decoder, which has a KV cache.
    model: Qwen/Qwen3-Embedding-0.6B
    stand_in: intfloat/e5-small-v2
    parallel: {tp: 2}
    args: {runner: pooling, max-model-len: 512}
    load:
      - {api: embeddings, requests: 40, prompt_tokens: [1, 256]}
      - {api: embeddings, pattern: shared_prefix}
tags: [nightly]
requires: {gpu_memory: 8GB}
