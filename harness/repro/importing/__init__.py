"""From a log or a bug report to what it says about vLLM. Nothing in the text is run."""
