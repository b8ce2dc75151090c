description: A request with an image fails on a mismatch of tensor shapes.
model: mistralai/Mistral-Small-3.1-24B-Instruct-2503
stand_in: tiny-dense
parallel: {tp: 2}
args: {limit-mm-per-prompt: image=10, max-model-len: 16384, disable-mm-preprocessor-cache: true}
# The report shows no request, so the image and the questions are ours.
load: {pattern: replay, file: tp2_image_shape_16661.jsonl}
tags: [regression]
# Later releases take limit-mm-per-prompt only as JSON.
requires: {device: cuda, gpu_memory: 40GB, versions: "<0.10"}
affected: {versions: "==0.8.4", link: "https://github.com/vllm-project/vllm/issues/16661"}
