"""From a bug report to a scenario, and from a failure to a bug report."""
