"""Runs side by side: comparisons, scaling fits and the report."""
