"""The order in which a run reads one source: it continues from a cursor, and skips what was read elsewhere."""

import threading
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .consumed import Consumed, Cursor
from .order import shuffled, shuffled_array

#: The places of the shuffled order that are searched for unread rows at a time.
BLOCK = 1 << 15
CACHED_BLOCKS = 2
#: The threads that read ahead share the index. The lock is global so that a data set can be pickled.
_LOCK = threading.Lock()


def starting_cursors(sources: list[Cursor], inherited: Consumed) -> list[Cursor]:
    """Return for each source an ancestor's cursor over the same rows and seed, or else the start of a new order."""
    free: dict[Cursor, list[Cursor]] = {}
    for cursor in sorted(inherited.cursors, key=lambda each: -each.drawn):
        free.setdefault(replace(cursor, name="", drawn=0), []).append(cursor)
    cursors, unknown = [], {cursor.name for cursor in inherited.cursors if not cursor.shards}
    for source in sources:
        if same := free.get(replace(source, name="")):
            same.sort(key=lambda cursor: cursor.name != source.name)
            cursors.append(same.pop(0))
        elif source.name in unknown or any(content_id in inherited.shard_places for content_id, _ in source.shards):
            # Another name gives another permutation, even if the number of windows is the same as before.
            cursors.append(replace(source, name=f"{source.name}/{len(inherited.cursors)}"))
        else:
            cursors.append(source)
    return cursors


class SourceOrder:
    """The rows of a source from `start` on. Until its first epoch ends, those that `was_read` finds are left out.

    Without such a test, any row is found in constant time. With one, the order is searched up to that row once.
    """

    def __init__(self, start: Cursor, was_read: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        self.start, self._was_read = start, was_read
        self._blocks = range(start.drawn, start.rows, BLOCK)
        #: The number of unread rows before each block that has been searched, and after the last of them.
        self._unread_before = [0]
        self._cache: dict[int, np.ndarray] = {}

    def row(self, taken: int) -> int:
        """Return the row that the run gets after it has taken so many from this source."""
        return shuffled(self._place(taken), self.start.rows, self.start.seed, self.start.name)

    def cursor_after(self, taken: int) -> Cursor:
        return replace(self.start, drawn=self._place(taken - 1) + 1) if taken > 0 else self.start

    def _place(self, taken: int) -> int:
        if self._was_read is None or taken < 0 or not self._blocks:
            return self.start.drawn + taken
        with _LOCK:
            before = self._unread_before
            while before[-1] <= taken and len(before) <= len(self._blocks):
                before.append(before[-1] + len(self._unread_places(len(before) - 1)))
            if taken >= before[-1]:
                return self.start.rows + taken - before[-1]
            block = bisect_right(before, taken) - 1
            return int(self._unread_places(block)[taken - before[block]])

    def _unread_places(self, block: int) -> np.ndarray:
        assert self._was_read is not None
        if block not in self._cache:
            start, first = self.start, self._blocks[block]
            places = np.arange(first, min(first + BLOCK, start.rows))
            if len(self._cache) == CACHED_BLOCKS:
                del self._cache[next(iter(self._cache))]
            self._cache[block] = places[~self._was_read(shuffled_array(places, start.rows, start.seed, start.name))]
        return self._cache[block]
