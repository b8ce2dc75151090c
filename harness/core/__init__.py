"""Plain data and helpers that every other package may use."""
