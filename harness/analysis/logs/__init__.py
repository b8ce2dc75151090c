"""From lines to processes, ranks and findings."""
