"""This machine's GPUs, cores and ports, and the leases on them."""
