"""Which vLLM: resolving, installing and caching it."""
