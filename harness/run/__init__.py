"""Planning a case and carrying the plan out."""
