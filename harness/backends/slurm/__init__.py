"""Each case as a job of a Slurm cluster."""
