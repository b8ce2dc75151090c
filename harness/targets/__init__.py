"""Which vLLM and which model: resolving, installing and caching them."""
