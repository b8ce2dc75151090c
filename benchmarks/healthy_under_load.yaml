description: Healthy servers, for the spread of their outputs under load.
model: {name: openai-community/gpt2, dtype: bfloat16}
parallel: {tp: 2}
args: {max-model-len: 1024}
load:
  - {requests: 3, prompt_tokens: 8, output_tokens: 8}
  - {requests: 24, prompt_tokens: [1, 48], output_tokens: [4, 16]}
outputs: {under_load: fail, tokens: 16}
timeouts: {stall: 5m}
variants:
  llama:
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    parallel: {tp: 1, dp: 2}
    args: {api-server-count: 1}
  moe:
    model: {name: ibm-granite/granite-3.1-1b-a400m-instruct}
  distilled:
    model: {name: distilbert/distilgpt2}
