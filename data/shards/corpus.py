"""Shards to batches: all that a trainer needs of its data."""

import hashlib
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from ...errors import InputError
from ..config import DataConfig, is_remote
from ..order import ORDER_VERSION, Interleaving, shuffled
from ..prefetch import map_ahead
from ..remote.facts import RemoteFacts
from ..tokenize.tokenizer import Tokenizer
from ..tokenize.tokenizer_files import fetched, is_hub_name, refuse_other_tokenizer, with_eos
from .manifest import digest
from .sources import Window, open_sources

#: A remote window is one request, and time goes on waiting, so many are in flight.
REMOTE_THREADS = 32
#: Local windows are read some at a time, or handing them between threads would cost more than reading them.
LOCAL_THREADS = 2
LOCAL_TOKENS_A_READ = 1 << 18
#: At first. A rank that has to wait reads further ahead, until all its threads are busy.
BATCHES_AHEAD = 2


@dataclass(frozen=True)
class Batch:
    #: int64 [rows, seq_len]
    tokens: np.ndarray
    #: int64 [rows], each an index into the names of the sources.
    sources: np.ndarray
    #: For pairs, int64 [rows, 2]: where each response starts, and where its padding does.
    responses: np.ndarray | None = None


class HeldOutSet:
    def __init__(self, names: list[str], batch: Batch) -> None:
        self.held_out_names, self._held_out = names, batch

    def held_out(self, rank: int, world: int) -> Batch:
        """This rank's part of a set that depends on neither the seed nor the number of ranks."""
        whole = self._held_out
        rows = share(len(whole.tokens), rank, world)
        responses = None if whole.responses is None else whole.responses[rows].copy()
        return Batch(whole.tokens[rows].copy(), whole.sources[rows].copy(), responses)

    def held_out_rows(self) -> list[list[int]]:
        """Without their padding."""
        rows, responses = self._held_out.tokens.tolist(), self._held_out.responses
        return rows if responses is None else [row[:end] for row, (_, end) in zip(rows, responses, strict=True)]

    def held_out_identity(self) -> str:
        tokens, responses = self._held_out.tokens, self._held_out.responses
        marks = [] if responses is None else responses.tolist()
        return digest([tokens.shape, hashlib.sha256(tokens.astype("<u4").tobytes()).hexdigest(), *marks])


class Corpus(HeldOutSet):
    """The windows of a recipe, in one order that depends only on the seed.

    Making one checks all that can be known before training. It holds nothing open, so it can be made on one
    rank and pickled to the others. `known` is the `remote_facts` of an earlier one, which spare most requests.
    """

    def __init__(
        self, config: DataConfig, seed: int, vocab_size: int | None, known: dict[str, Any] | None = None
    ) -> None:
        if config.pairs:
            raise InputError("this needs token shards, and the recipe has data.pairs")
        config.check()
        for facts in (RemoteFacts(known), RemoteFacts()):
            opened = open_sources(config.absolute(), vocab_size, facts)
            if facts.still_hold():
                break
        self.remote_facts = facts.to_dict()
        self.seed = seed
        self.seq_len = config.seq_len
        self.vocab_size = opened.vocabulary.size
        self.tokenizer = opened.vocabulary.tokenizer
        self.eos_id = opened.vocabulary.eos_id
        self.source_names = list(opened.training)
        self._sources = list(opened.training.values())
        self._by_size = not config.weights
        self._interleaving = Interleaving(
            [config.weights.get(name, source.windows) for name, source in opened.training.items()]
        )
        self._remote = any(is_remote(shard.path) for source in self._sources for shard in source.shards)

        held_out = [Window(index, *place) for index, places in enumerate(opened.held_out.values()) for place in places]
        super().__init__(list(opened.held_out), self.read(held_out))

    def identity(self) -> dict[str, str]:
        """All that decides the order and content of training windows, but not where the files are."""
        identity = {
            "version of the data order": str(ORDER_VERSION),
            "run.seed": str(self.seed),
            "data.seq_len": str(self.seq_len),
            "data.weights": "by size" if self._by_size else ":".join(map(str, self._interleaving.weights)),
        }
        withheld = []
        for name, source in zip(self.source_names, self._sources, strict=True):
            identity[f"shards of source {name}"] = digest([shard.fingerprint for shard in source.shards])
            withheld += [
                shard.tokens // self.seq_len - kept for shard, kept in zip(source.shards, source.counts, strict=True)
            ]
        if any(withheld):
            identity["data.held_out"] = f"{sum(withheld)} windows of the training shards, {digest(withheld)}"
        return identity

    def summary(self, sequences: int) -> list[str]:
        """What a run of this many windows will read, as the lines of a table."""
        files = [len(source.shards) for source in self._sources]
        sizes = [source.windows for source in self._sources]
        reads = self._interleaving.counts(sequences)
        entries = list(zip(self.source_names, files, sizes, reads, strict=True))
        if len(entries) > 1:
            entries.append(("all", sum(files), sum(sizes), sequences))
        width = max(len(name) for name in ["source", *self.source_names])
        lines = [f"{'source':<{width}}  {'files':>6}  {'tokens':>8}  {'to read':>8}  {'share':>6}  {'epochs':>8}"]
        lines += [
            f"{name:<{width}}  {shards:>6,}  {short_count(size * self.seq_len):>8}  "
            f"{short_count(read * self.seq_len):>8}  {read / max(sequences, 1):>6.1%}  {read / size:>8.4g}"
            for name, shards, size, read in entries
        ]
        return [*lines, f"held out: {len(self._held_out.tokens):,} windows of {self.seq_len:,} tokens"]

    def tokenizer_to_keep(self, of_model: Tokenizer | str | None) -> Tokenizer | str | None:
        """That of a model trained on these shards. A name on the Hub stays one, so training never waits for the Hub."""
        refuse_other_tokenizer(of_model, self.tokenizer)
        kept = of_model or self.tokenizer
        if kept is None or (isinstance(kept, str) and is_hub_name(kept)):
            return kept
        tokenizer = fetched(kept)
        # Shards made elsewhere record no EOS, but they end in it.
        endings = {shard.last_id for source in self._sources for shard in source.shards}
        eos_id = endings.pop() if len(endings) == 1 and endings <= tokenizer.special_ids else self.eos_id
        if eos_id is None or (of_model and tokenizer.eos_id is not None):
            return tokenizer.stopping_at([eos_id])
        return with_eos(tokenizer, eos_id)

    def tokens_in(self, position: int, rows: int) -> int:
        return rows * self.seq_len

    def tokens_by_source(self, position: int) -> dict[str, int]:
        counts = self._interleaving.counts(position)
        return {name: windows * self.seq_len for name, windows in zip(self.source_names, counts, strict=True)}

    def window(self, position: int) -> Window:
        """Where the window at this position of the order lies."""
        index, drawn = self._interleaving.locate(position)
        source = self._sources[index]
        return Window(index, *source.locate(shuffled(drawn, source.windows, self.seed, self.source_names[index])))

    def read(self, windows: Sequence[Window]) -> Batch:
        """Any windows, fetched side by side."""
        return read_windows(windows, self.seq_len, self.vocab_size)

    def batches(self, position: int, batch_size: int, rank: int, world: int) -> Generator[Batch, None, None]:
        """This rank's rows of each batch from `position` on, read ahead in the background until closed."""
        rows = range(batch_size)[share(batch_size, rank, world)]
        threads = REMOTE_THREADS if self._remote else LOCAL_THREADS
        stride = 1 if self._remote else max(1, LOCAL_TOKENS_A_READ // self.seq_len)
        pieces = [rows[start : start + stride] for start in range(0, len(rows), stride)] or [rows]
        reads = ([first + row for row in piece] for first in count(position, batch_size) for piece in pieces)

        def read_at(positions: list[int]) -> Batch:
            return self._read_in_turn([self.window(each) for each in positions])

        with closing(map_ahead(read_at, reads, threads, BATCHES_AHEAD * len(pieces), 2 * threads)) as parts:
            while True:
                yield self._join(islice(parts, len(pieces)))

    def _read_in_turn(self, windows: Sequence[Window]) -> Batch:
        tokens = np.empty((len(windows), self.seq_len), np.int64)
        for row, window in enumerate(windows):
            tokens[row] = window.shard.read(window.start, self.seq_len, self.vocab_size)
        return Batch(tokens, np.array([window.source for window in windows], np.int64))

    def _join(self, parts: Iterable[Batch]) -> Batch:
        batches = list(parts) or [self._read_in_turn([])]
        if len(batches) == 1:
            return batches[0]
        return Batch(
            np.concatenate([batch.tokens for batch in batches]),
            np.concatenate([batch.sources for batch in batches]),
        )


def read_windows(windows: Sequence[Window], seq_len: int, vocab_size: int) -> Batch:
    rows = map_ahead(
        lambda each: each.shard.read(each.start, seq_len, vocab_size), windows, REMOTE_THREADS, len(windows)
    )
    tokens = np.array(list(rows), np.int64).reshape(-1, seq_len)
    return Batch(tokens, np.array([window.source for window in windows], np.int64))


def short_count(number: int) -> str:
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e4, "k")):
        if number >= size:
            return f"{number / (1e3 if unit == 'k' else size):.2f}{unit}"
    return f"{number:,}"


def share(rows: int, rank: int, world: int) -> slice:
    return slice(rows * rank // world, rows * (rank + 1) // world)
