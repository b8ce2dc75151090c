"""A seeded fault campaign: the whole command against the test double, and an audit of each run."""
