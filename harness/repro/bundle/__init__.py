"""A failure, packed for a report to vLLM."""
