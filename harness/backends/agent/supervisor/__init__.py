"""The process that runs on every node. Standard library only, Python 3.8 or later."""
