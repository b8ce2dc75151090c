"""What differs between vLLM versions."""
