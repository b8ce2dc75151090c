"""Scripts that call vLLM or torch inside a target. They can use only what vLLM brings."""
