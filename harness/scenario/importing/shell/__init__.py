"""Shell scripts, parsed by tree-sitter and followed as bash would, but never run."""
