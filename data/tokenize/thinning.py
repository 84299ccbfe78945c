"""Thins the text that a tokenizer learns from, so that training it fits in memory."""

import random
import re
from collections.abc import Iterable, Iterator

#: The trainer takes up to 270 bytes of memory for each byte of distinct words; each word counts for a few bytes more.
MAX_WORD_BYTES = 6_000_000
_WORD_OVERHEAD = 4
#: As the trainer cuts them, so that text which fits gives the same words as if it were whole.
_PIECE = 4096
#: The words of byte-level BPE.
_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")
_PILES = 1024
_SEPARATOR = b"\xff"  # Never in UTF-8.


def thinned(texts: Iterable[str]) -> Iterator[str]:
    """All the pieces of the texts or, where they hold too many distinct words, a random choice of them."""
    # Packed into piles, since millions of short strings would take gigabytes themselves.
    piles = [bytearray() for _ in range(_PILES)]
    chance = random.Random(0)
    for text in texts:
        for start in range(0, len(text), _PIECE):
            piles[int(chance.random() * _PILES)] += text[start : start + _PIECE].encode() + _SEPARATOR
    seen: set[str] = set()
    room = MAX_WORD_BYTES
    while piles:
        for piece in map(bytearray.decode, piles.pop().split(_SEPARATOR)[:-1]):
            words = set(_WORD.findall(piece)) - seen
            room -= len("".join(words).encode()) + _WORD_OVERHEAD * len(words)
            if room < 0:
                return
            seen |= words
            yield piece
