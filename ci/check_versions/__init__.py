"""Checks harness/dialect against the source of vLLM's releases, which it only reads."""
