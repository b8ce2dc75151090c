"""From a command, a log or a bug report to a scenario. Nothing in the text is run."""
