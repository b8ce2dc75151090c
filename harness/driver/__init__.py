"""Scripts that run inside a target. They can use only what vLLM brings."""
