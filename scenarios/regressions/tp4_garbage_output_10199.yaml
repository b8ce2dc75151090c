description: Mistral Large answers a long prompt with garbage, and nothing crashes.
# The reporter served a local copy of Mistral Large 2407; this is its hub id.
model: mistralai/Mistral-Large-Instruct-2407
stand_in: tiny-dense
parallel: {tp: 4}
# The limit on the context is ours, so that the KV cache fits beside the weights.
args: {tokenizer-mode: mistral, load-format: safetensors, config-format: mistral, max-model-len: 32768}
# The context is known only to be long; its length is our choice.
outputs: {reference: "0.6.1.post2", padding: 16000}
timeouts: {startup: 45m}
tags: [regression]
requires: {gpu_memory: 80GB}
affected: {versions: "==0.6.3.post1", link: "https://github.com/vllm-project/vllm/issues/10199"}
