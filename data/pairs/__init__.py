"""Prompt and response pairs as a data set."""
