"""Testing a server that somebody else has started, for --url."""
