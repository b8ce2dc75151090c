description: One engine whose layers are split over two ranks.
model: Qwen/Qwen3-0.6B
stand_in: tiny-dense
parallel: {tp: 2}
mode: [eager, graph]
args: {max-model-len: 4096}
load: {pattern: burst, requests: 20, prompt_tokens: 256, output_tokens: 32}
