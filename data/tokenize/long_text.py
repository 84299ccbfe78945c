"""Encodes a long text a piece at a time, since the library needs some 160 bytes of memory for each character."""

import re
from collections.abc import Iterator
from itertools import islice

from .tokenizer import Tokenizer

PIECE_CHARACTERS = 1 << 16
#: A cut is checked with this much text on each side of it.
CONTEXT_CHARACTERS = 512
_WORD_END = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=\s)")
_CUTS_TRIED = 64


def encode_in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """Yield the ids of `tokenizer.encode(text)` in parts."""
    start = 0
    while start < len(text):
        end = _next_cut(tokenizer, text, start + PIECE_CHARACTERS)
        # Encode each piece after some earlier text, since a tokenizer may put a space before a text's first word.
        context = text[max(start - CONTEXT_CHARACTERS, 0) : start]
        yield tokenizer.encode(context + text[start:end])[len(tokenizer.encode(context)) :]
        start = end


def _next_cut(tokenizer: Tokenizer, text: str, earliest: int) -> int:
    """Find an end of a word at which the text that follows changes no earlier token, or else the end of the text."""
    for match in islice(_WORD_END.finditer(text, earliest), _CUTS_TRIED):
        first, cut = max(match.start() - CONTEXT_CHARACTERS, 0), match.start()
        before = tokenizer.encode(text[first:cut])
        if tokenizer.encode(text[first : cut + CONTEXT_CHARACTERS])[: len(before)] == before:
            return cut
    return len(text)
