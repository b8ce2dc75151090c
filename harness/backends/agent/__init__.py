"""All that runs on a node, under the Python of the target."""
