"""The model of a case, as a folder on this machine."""
