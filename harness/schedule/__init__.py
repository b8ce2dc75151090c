"""Which devices and ports a case gets."""
