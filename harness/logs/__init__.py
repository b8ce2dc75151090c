"""From lines to processes, ranks and findings. Nothing here launches anything."""
