"""Where nodes run: what holds their devices, and what starts their supervisors."""
