"""The one interface between the trainer and its data: rows in an order set by the seed and by earlier runs."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .config import DataConfig
from .consumed import Consumed, Cursor
from .order import ORDER_VERSION, Interleaving
from .packing import document_spans
from .shards.manifest import digest
from .tokenize.tokenizer import Tokenizer
from .unread import SourceOrder, starting_cursors

#: A run keeps a whole tokenizer, or for shards made elsewhere its name on the Hub, which training never waits for.
KeptTokenizer = Tokenizer | str | None


@dataclass(frozen=True)
class Batch:
    #: int64 [rows, seq_len]
    tokens: np.ndarray
    #: int64 [rows], each an index into the names of the sources.
    sources: np.ndarray
    #: For padded rows, int64 [rows, 2]: the first token to be predicted, and where the padding starts.
    responses: np.ndarray | None = None
    #: For rows of several documents, bool [rows, seq_len]: False at the padding that follows each.
    real: np.ndarray | None = None

    def __getitem__(self, rows: Any) -> "Batch":
        marks = (None if each is None else each[rows] for each in (self.responses, self.real))
        return Batch(self.tokens[rows], self.sources[rows], *marks)

    @property
    def is_padded(self) -> bool:
        return self.responses is not None

    @property
    def spans(self) -> np.ndarray:
        """As `responses`, for any rows."""
        return np.tile([1, self.tokens.shape[1]], (len(self.tokens), 1)) if self.responses is None else self.responses

    def masks(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that are no padding, and those from which on the next-token loss counts."""
        if self.real is not None:
            return self.real, np.pad(self.real, ((0, 0), (1, 0)))[:, :-1]  # nothing predicts a document's first token
        positions, spans = np.arange(self.tokens.shape[1]), self.spans
        return positions < spans[:, 1:], positions >= spans[:, :1]

    def documents(self) -> Iterator[tuple[int, np.ndarray, int]]:
        """Each pair, document or whole window: its row, its tokens, and the place of the first that is predicted."""
        firsts = self.spans[:, 0]
        for row, start, end in document_spans(self.masks()[0]).tolist():
            yield row, self.tokens[row, start:end], int(firsts[row])

    def longest_first(self) -> "Batch":
        """Brings rows of like lengths into the same micro-batch."""
        return self[(-self.spans[:, 1]).argsort(kind="stable")] if self.is_padded else self


class HeldOutSet:
    """Rows that depend on neither the seed nor the number of ranks."""

    def __init__(self, names: list[str], batch: Batch) -> None:
        self.held_out_names, self._held_out = names, batch

    def held_out(self, rank: int, world: int) -> Batch:
        return self._held_out[share(len(self._held_out.tokens), rank, world)]

    def held_out_identity(self) -> str:
        tokens, marks = self._held_out.tokens, self._held_out.spans.tolist() if self._held_out.is_padded else []
        return digest([tokens.shape, hashlib.sha256(tokens.astype("<u4").tobytes()).hexdigest(), *marks])


class DataSet(HeldOutSet, ABC):
    """Making one checks all that can be known before training. It holds nothing open, so it can be pickled."""

    vocab_size: int
    #: What it found out from remote hosts, which spares a resume most of its requests.
    remote_facts: dict[str, Any]

    def _order_sources(
        self, config: DataConfig, seed: int, shards: Mapping[str, list[tuple[str, int]]], inherited: Consumed
    ) -> None:
        """Set the order, given the content id and the number of rows of each source's shards."""
        self.seed, self.seq_len, self.source_names, self.inherited = seed, config.seq_len, list(shards), inherited
        window = 0 if config.pairs else config.seq_len
        sources = [Cursor(window, tuple(each), seed, name) for name, each in shards.items()]
        self._sizes = [source.rows for source in sources]
        self._interleaving = Interleaving([config.weights.get(source.name, source.rows) for source in sources])
        self._weights = ":".join(map(str, self._interleaving.weights)) if config.weights else "by size"
        cursors = enumerate(starting_cursors(sources, inherited))
        self._orders = [SourceOrder(cursor, self._read_elsewhere(source, cursor)) for source, cursor in cursors]
        self._counts_at_start = self._interleaving.counts(inherited.position)

    def _read_elsewhere(self, source: int, start: Cursor) -> Callable[[np.ndarray], np.ndarray] | None:
        """Return a test for the rows of a source that an ancestor has read, or None if `start` accounts for all."""
        return self.inherited.window_test(start)

    @property
    def rows(self) -> int:
        """In one pass over all the training data."""
        return sum(self._sizes)

    def _locate(self, position: int) -> tuple[int, int]:
        """The source at this position of the order, and which of its rows."""
        source, drawn = self._interleaving.locate(position)
        return source, self._orders[source].row(drawn - self._counts_at_start[source])

    def consumed(self, position: int) -> Consumed:
        """Return all that the run and its ancestors have read before this position."""
        counts = zip(self._orders, self._interleaving.counts(position), self._counts_at_start, strict=True)
        cursors = tuple(order.cursor_after(now - before) for order, now, before in counts)
        own = Consumed(cursors, position=position, tokens=self.tokens_read(position))
        return self.inherited.followed_by(self._with_details(own))

    def _with_details(self, own: Consumed) -> Consumed:
        """Add what only this kind of data knows to the record of the run's own cursors."""
        return own

    def tokens_read(self, position: int) -> dict[str, int]:
        """Return each source's tokens so far, which count on from the parent's under `train.init_with=progress`."""
        offsets = self._token_offsets
        return {name: tokens + offsets[name] for name, tokens in self.tokens_by_source(position).items()}

    @cached_property
    def _token_offsets(self) -> dict[str, int]:
        at_start = self.tokens_by_source(self.inherited.position)
        return {name: self.inherited.tokens.get(name, 0) - tokens for name, tokens in at_start.items()}

    def identity(self) -> dict[str, str]:
        """With `inherited`, all that decides the order and content of the training rows, but not their paths."""
        order = {"run.seed": str(self.seed), "data.seq_len": str(self.seq_len), "data.weights": self._weights}
        return {"version of the data order": str(ORDER_VERSION), **order, **self._content_identity()}

    @abstractmethod
    def _content_identity(self) -> dict[str, str]: ...

    @abstractmethod
    def batches(self, position: int, batch_size: int, rank: int, world: int) -> Generator[Batch, None, None]:
        """This rank's rows of each batch from `position` on, until it is closed."""

    @abstractmethod
    def tokens_in(self, position: int, rows: int) -> int:
        """In so many rows from this position on, with those that document masks displace and without padding."""

    @abstractmethod
    def tokens_by_source(self, position: int) -> dict[str, int]:
        """The same for the rows before this position."""

    @abstractmethod
    def summary(self, sequences: int) -> list[str]:
        """What a run of this many rows will read, as lines of text."""

    @abstractmethod
    def tokenizer_to_keep(self, of_model: KeptTokenizer) -> KeptTokenizer:
        """That of a model after it is trained on this data, given the one that it has before."""


def short_count(number: int) -> str:
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e4, "k")):
        if number >= size:
            return f"{number / (1e3 if unit == 'k' else size):.2f}{unit}"
    return f"{number:,}"


def share(rows: int, rank: int, world: int) -> slice:
    return slice(rows * rank // world, rows * (rank + 1) // world)
