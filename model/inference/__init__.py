"""Decoding with a cache, from token ids or from text."""
