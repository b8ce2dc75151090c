"""Finding the first vLLM that has a bug."""
