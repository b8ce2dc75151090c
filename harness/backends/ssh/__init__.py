"""Hosts that are reached through OpenSSH, on each of which a copy of the harness does the work."""
