"""The vllm-harness command."""
