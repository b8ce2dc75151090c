"""What changed between nights, as a page, a summary, JSON and JUnit XML."""
