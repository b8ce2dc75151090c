"""From a failing case to the smallest one with the same bug."""
