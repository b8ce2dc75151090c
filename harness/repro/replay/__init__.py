"""Running again what a recording or a bundle holds."""
