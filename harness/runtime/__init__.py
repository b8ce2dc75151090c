"""Where supervisors run. A runtime only starts, reaches and destroys them."""
