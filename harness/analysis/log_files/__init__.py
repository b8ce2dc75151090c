"""Logs that the harness did not record: from files as people keep them to lines and ranks."""
