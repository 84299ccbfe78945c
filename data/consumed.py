"""A record of the data that a model has been trained on. It identifies data by content, and needs no earlier run."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from .order import shuffled_array

if TYPE_CHECKING:
    from .pairs.reading import Pair


@dataclass(frozen=True)
class Cursor:
    """A place in the shuffled order of one source."""

    #: The tokens in a window, or 0 for pairs.
    seq_len: int
    #: The content id of each shard, with its number of training rows. A source of pairs counts as one shard.
    #: It is empty for a source of a run from before version 3 whose data could not be found.
    shards: tuple[tuple[str, int], ...]
    #: These two decide the permutation.
    seed: int
    name: str
    #: The number of rows that lie before this place, over all epochs.
    drawn: int = 0

    @cached_property
    def rows(self) -> int:
        return sum(rows for _, rows in self.shards)

    def has_passed(self, rows: np.ndarray) -> np.ndarray:
        """Return True for each of these rows that comes before the cursor."""
        if self.drawn >= self.rows:
            return np.ones(len(rows), bool)
        return shuffled_array(rows, self.rows, self.seed, self.name, inverse=True) < self.drawn


@dataclass(frozen=True)
class Consumed:
    """All that a run and its ancestors have read. It is empty for a new model."""

    cursors: tuple[Cursor, ...] = ()
    #: For each shard whose end was held out, by its content id, the first token of that end.
    reserved: dict[str, int] = field(default_factory=dict)
    #: For each corpus from `ncp tokenize`, by the hash of its first document, the smallest share that was held out.
    splits: dict[str, float] = field(default_factory=dict)
    #: The ids that `pair_ids_of` gives the pairs that were read, as little-endian 64-bit integers in Base64.
    pairs: str = ""
    #: The position in the run's order at which all this had been read, and the run's tokens by source up to there.
    position: int = 0
    tokens: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Consumed":
        cursors = tuple(
            Cursor(**each | {"shards": tuple((str(content_id), int(rows)) for content_id, rows in each["shards"])})
            for each in values["cursors"]
        )
        return replace(cls(**values), cursors=cursors)

    def followed_by(self, later: "Consumed") -> "Consumed":
        """Return the union of both records, with the position and the token counts of the later one."""
        in_order = sorted((*self.cursors, *later.cursors), key=lambda cursor: cursor.drawn)
        furthest = {replace(cursor, drawn=0): cursor for cursor in in_order if cursor.drawn > 0}
        return replace(
            later,
            cursors=tuple(furthest.values()),
            reserved=_smallest(self.reserved, later.reserved),
            splits=_smallest(self.splits, later.splits),
            pairs=_encoded([self.pair_ids, later.pair_ids]),
        )

    @cached_property
    def shard_places(self) -> dict[str, list[tuple[int, int, int]]]:
        """For each shard that was trained on: the index of a cursor, and the shard's first row and rows under it."""
        places: dict[str, list[tuple[int, int, int]]] = {}
        for index, cursor in enumerate(self.cursors):
            first = 0
            for content_id, rows in cursor.shards:
                places.setdefault(content_id, []).append((index, first, rows))
                first += rows
        return places

    def has_tokens(self, content_id: str, start: int, length: int) -> bool:
        """Return True if any of these tokens of a shard was trained on, in a window of any length."""
        for index, first, rows in self.shard_places.get(content_id, []):
            cursor = self.cursors[index]
            windows = np.arange(start // cursor.seq_len, min(-(-(start + length) // cursor.seq_len), rows))
            if cursor.has_passed(first + windows).any():
                return True
        return False

    def window_test(self, source: Cursor) -> Callable[[np.ndarray], np.ndarray] | None:
        """Return a test for the windows of a source that other cursors have passed, or None if there are none."""
        test = _WindowTest(self, source)
        return test if test.overlaps else None

    @cached_property
    def pair_ids(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.pairs), "<u8")

    def with_new_prompts(self, pairs: list["Pair"]) -> list["Pair"]:
        """Return the pairs whose prompts were not trained on, with any response."""
        if not self.pairs:
            return pairs
        is_new = ~np.isin(pair_ids_of(pairs) >> 32, self.pair_ids >> 32)
        return list(compress(pairs, is_new))

    def pair_test(self, pair_ids: np.ndarray) -> Callable[[np.ndarray], np.ndarray] | None:
        """As `window_test`, for a source of these pairs."""
        was_read = np.isin(pair_ids, self.pair_ids)
        return was_read.take if was_read.any() else None

    def with_pairs(self, sources: Iterable[np.ndarray]) -> "Consumed":
        """Record the pairs that the cursors have passed, given the ids of each cursor's source."""
        passed = (ids[each.has_passed(np.arange(len(ids)))] for each, ids in zip(self.cursors, sources, strict=True))
        return replace(self, pairs=_encoded(passed))


class _WindowTest:
    """Finds the windows of a source that were read in another order, or as a part of other sources."""

    def __init__(self, consumed: Consumed, source: Cursor) -> None:
        self.starts = np.cumsum([0, *(rows for _, rows in source.shards)])
        # A cursor has several entries if it lists a shard several times. Each gives, for every shard of the source,
        # its first row and its number of rows under that cursor.
        overlaps: dict[tuple[int, int], np.ndarray] = {}
        others = [each.seq_len == source.seq_len and each != source for each in consumed.cursors]
        for shard, (content_id, _) in enumerate(source.shards):
            copies: dict[int, int] = {}
            for index, first, rows in consumed.shard_places.get(content_id, []):
                if others[index]:
                    copy = copies[index] = copies.get(index, 0) + 1
                    if (index, copy) not in overlaps:
                        overlaps[index, copy] = np.zeros((len(source.shards), 2), np.int64)
                    overlaps[index, copy][shard] = first, rows
        self.overlaps = [(consumed.cursors[index], places) for (index, _), places in overlaps.items()]

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        shards = np.searchsorted(self.starts, windows, side="right") - 1
        within, was_read = windows - self.starts[shards], np.zeros(len(windows), bool)
        for cursor, places in self.overlaps:
            shared = within < places[shards, 1]
            was_read[shared] |= cursor.has_passed(places[shards[shared], 0] + within[shared])
        return was_read


def pair_ids_of(pairs: Sequence["Pair"]) -> np.ndarray:
    """Return 64 bits for each pair: a hash of its prompt in the upper half, and of all its tokens in the lower."""
    halves = (hashlib.blake2b(pair.ids.tobytes(), digest_size=4).digest() + pair.prompt_key[:4] for pair in pairs)
    return np.frombuffer(b"".join(halves), "<u8")


def _encoded(ids: Iterable[np.ndarray]) -> str:
    return base64.b64encode(np.unique(np.concatenate(list(ids))).astype("<u8").tobytes()).decode()


def _smallest(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return first | {key: min(value, first.get(key, value)) for key, value in second.items()}
