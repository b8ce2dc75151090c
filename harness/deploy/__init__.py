"""Where a case runs and on which nodes, and those nodes while they run."""
