"""Puts the time and the rank in front of each line of a job's log. It does not import PyTorch."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

#: Matches what `stamped` puts in front of a line, if anything.
STAMP = r"(?:\[[\d: -]+ rank \d+\] )?"
_rank: int | None = None


def stamped(text: str, rank: int) -> str:
    stamp = f"[{time.strftime('%Y-%m-%d %H:%M:%S')} rank {rank}] "
    return "\n".join(stamp + line for line in text.split("\n"))


@contextmanager
def logging_as(rank: int) -> Iterator[None]:
    """Within the block, `for_log` stamps text as coming from this rank."""
    global _rank
    before, _rank = _rank, rank
    try:
        yield
    finally:
        _rank = before


def for_log(text: str) -> str:
    return text if _rank is None else stamped(text, _rank)
