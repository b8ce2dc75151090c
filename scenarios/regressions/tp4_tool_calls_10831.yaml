description: The Hermes parser fails on the JSON of tool calls that are not streamed.
# Known only as Qwen2.5 72B AWQ with this parser; the hub id and the requests are our choice.
model: Qwen/Qwen2.5-72B-Instruct-AWQ
stand_in: tiny-dense
parallel: {tp: 4}
args: {enable-auto-tool-choice: true, tool-call-parser: hermes}
# The calls themselves are not checked, so the failure can show only as an error in the log.
load: {pattern: replay, file: tp4_tool_calls_10831.jsonl, stream: false}
timeouts: {startup: 30m}
tags: [regression]
requires: {device: cuda, gpu_memory: 24GB}
affected: {versions: "==0.6.4.post1", link: "https://github.com/vllm-project/vllm/issues/10831"}
