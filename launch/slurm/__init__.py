"""Runs under Slurm: the options of a job, its script, and its submission."""
