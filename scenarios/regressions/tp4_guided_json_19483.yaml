description: A mix of plain and guided JSON requests now and then causes an illegal memory access.
# Known only as Qwen2.5 72B; the hub id and the default flags are our choice.
model: Qwen/Qwen2.5-72B-Instruct
stand_in: tiny-dense
parallel: {tp: 4}
# It struck live traffic, with no known trigger. The requests are ours, and a pass proves little.
load: {pattern: replay, file: tp4_guided_json_19483.jsonl}
timeouts: {startup: 30m}
tags: [regression]
requires: {device: cuda, gpu_memory: 48GB}
affected: {versions: ">=0.9.0.1,<=0.9.1", link: "https://github.com/vllm-project/vllm/issues/19483"}
