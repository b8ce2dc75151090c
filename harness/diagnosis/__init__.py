"""From the names of logs, or of a recording, to a verdict and its report."""
