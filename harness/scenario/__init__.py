"""Scenario files: their schema, their loading and their expansion into cases."""
