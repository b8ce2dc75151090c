"""From findings and events to a verdict."""
