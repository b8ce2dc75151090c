description: A prefiller hands each prompt's KV cache to a decoder, and the answers are one server's.
model: Qwen/Qwen3-0.6B
stand_in: {name: openai-community/gpt2, dtype: float32}
args: {max-model-len: 1024}
roles: {prefill: {}, decode: {}}
load: {pattern: burst, requests: 20, prompt_tokens: 256, output_tokens: 32}
outputs: {reference: one_server}
matrix:
  router: [null, vllm-router]
variants:
  decode_tp2:
    description: Each rank of the decoder fetches its own heads.
    roles: {decode: {parallel: {tp: 2}}}
    router: null
  prefill_tp2:
    description: The decoder gathers its heads from two ranks.
    roles: {prefill: {parallel: {tp: 2}}}
    router: null
  replicas:
    description: Two decoders share one prefiller.
    roles: {decode: {replicas: 2}}
    router: null
tags: [nightly]
requires: {gpu_memory: 8GB}
