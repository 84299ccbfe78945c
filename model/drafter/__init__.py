"""The drafter: its network, its training losses, and speculative decoding with it."""
