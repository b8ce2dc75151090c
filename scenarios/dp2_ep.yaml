description: Two data-parallel engines that share their experts.
model: deepseek-ai/DeepSeek-V2-Lite
stand_in: tiny-moe
parallel: {dp: 2, ep: true}
mode: [eager, graph]
# The report has the model's own context of 163,840 tokens, whose KV cache does not fit 24 GB.
args: {max-num-seqs: 512, gpu-memory-utilization: 0.9, max-model-len: 4096}
load: {pattern: burst, requests: 20, prompt_tokens: 1000, output_tokens: 64}
tags: [smoke, nightly]
requires: {gpu_memory: 24GB}
# Startup died in the symmetric-memory rendezvous, on some commits between these releases.
affected: {versions: ">0.10.2,<0.11.0", link: "https://github.com/vllm-project/vllm/issues/24694"}

known_failure:
  - device: cpu
    kind: native-crash
    message: cpu_fused_moe
    reason: vLLM's CPU MoE kernel ignores the expert map, and reads experts that its rank lacks.
  - device: cpu
    kind: python-exception
    message: (?s)in cpu_fused_moe_torch.*IndexError
    reason: vLLM's plain-torch CPU MoE ignores the expert map, and indexes experts that its rank lacks.

variants:
  control:
    description: The same engines without expert parallelism, to tell an EP fault from a DP one.
    parallel: {ep: false}
    mode: eager
    known_failure: []
