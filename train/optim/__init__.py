"""Muon and AdamW, the learning rate's schedule, and the guard against bad steps."""
