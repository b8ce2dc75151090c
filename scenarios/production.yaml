# To describe your own, add `container` and `mounts`, and write the key as "${NAME}".
description: A keyed server under a mix of chat, JSON and tool calls.
model: HuggingFaceTB/SmolLM2-135M-Instruct
stand_in: HuggingFaceTB/SmolLM2-135M-Instruct  # it is small enough itself
args:
  api-key: catalogue-key-0001
  served-model-name: assistant
  max-model-len: 2048
  enable-auto-tool-choice: true
  tool-call-parser: hermes
load:
  pattern: concurrency
  requests: 16
  concurrency: 4
  api: chat
  mix:
    - {weight: 2}
    - prompt: [Rate this review as JSON. The soup was cold., Rate this review as JSON. A fine meal.]
      json_schema:
        type: object
        properties: {mood: {enum: [good, bad]}, stars: {enum: [1, 2, 3, 4, 5]}}
        required: [mood, stars]
        additionalProperties: false
    - prompt: What is the weather in Oslo?
      tool_choice: weather
      tools:
        - name: weather
          description: Gives a city's weather.
          strict: true  # without it, vLLM 0.32.0 leaves the arguments to the model
          parameters:
            type: object
            properties: {city: {enum: [Oslo, Lima]}}
            required: [city]
            additionalProperties: false
variants:
  ngram:
    description: The same, with speculation that has to accept some tokens.
    args:
      speculative-config: {method: ngram, num_speculative_tokens: 3, prompt_lookup_max: 3, prompt_lookup_min: 2}
    known_failure:
      device: cpu
      versions: "==0.19.1"
      kind: python-exception
      message: spec decode is not supported
      reason: This release cannot speculate on the CPU.
tags: [nightly]
requires: {gpu_memory: 4GB}
