"""Gathering what a maintainer would ask for next, while a deployment still runs."""
