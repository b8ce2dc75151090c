description: One rank. If this fails, parallelism is not the cause.
model: Qwen/Qwen3-0.6B
stand_in: tiny-dense
mode: [eager, graph]
args: {max-model-len: 4096}
load: {pattern: burst, requests: 20, prompt_tokens: 256, output_tokens: 32}
