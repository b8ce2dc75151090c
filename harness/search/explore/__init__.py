"""A search for failures that nobody wrote a scenario for."""
