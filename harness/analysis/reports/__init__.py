"""Verdicts as text and XML, for people and for CI."""
