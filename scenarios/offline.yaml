extends: _moe.yaml
description: LLM(...).generate, without a server.
entrypoint: offline
matrix:
  parallel: [{tp: 2}, {dp: 2}]
variants:
  idle_rank:
    description: DP rank 1 has no prompts, and sends the placeholder that vLLM asks for.
    parallel: {dp: 2}
    load: {pattern: one_rank}
  empty_rank:
    description: DP rank 1 has no prompts, and sends nothing.
    parallel: {dp: 2}
    load: {pattern: one_rank}
    placeholder_prompt: false
    known_failure:
      device: cpu
      versions: "==0.19.1"
      kind: hang
      message: no token came
      reason: Offline, nothing wakes an idle engine, so its peer waits in a collective for ever.
