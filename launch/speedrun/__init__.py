"""The largest fair experiment that fits some hours of this machine."""
