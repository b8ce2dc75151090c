"""One case from its plan to its results."""
