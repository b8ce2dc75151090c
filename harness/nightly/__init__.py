"""The recordings of many nights, read as one history."""
