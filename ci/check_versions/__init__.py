"""Checks harness/core/compat against the source of vLLM's releases, which it only reads."""
