"""Sweeps: from a file to a grid of runs, here or on Slurm."""
