"""What runs inside a target for the offline entry point. It can use only what vLLM brings."""
