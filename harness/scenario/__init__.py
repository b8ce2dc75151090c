"""Scenario files and settings: their schema, their loading and their expansion into cases."""
