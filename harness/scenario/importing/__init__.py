"""From a deployment file or a command to a scenario. Nothing in the text is run."""
