"""Token shards, cut into windows, as a data set."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np

from ...errors import InputError
from ..config import DataConfig, is_remote
from ..consumed import Consumed
from ..dataset import Batch, DataSet, KeptTokenizer, share, short_count
from ..packing import document_spans, pack_windows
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


class Corpus(DataSet):
    """The windows of a recipe's shards. `known` is the `remote_facts` of an earlier one.

    Under document masks, each document starts at a multiple of `chunk`. `inherited` is what the model has read.
    """

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        vocab_size: int | None,
        known: dict[str, Any] | None = None,
        chunk: int = 1,
        inherited: Consumed | None = None,
    ) -> None:
        if config.pairs:
            raise InputError("this needs token shards, and the recipe has data.pairs")
        config.check()
        inherited = inherited or Consumed()
        for facts in (RemoteFacts(known), RemoteFacts()):
            opened = open_sources(config.absolute(), vocab_size, facts, inherited)
            if facts.still_hold():
                break
        self.remote_facts = facts.to_dict()
        self._vocabulary, self.vocab_size = opened.vocabulary, opened.vocabulary.size
        self.tokenizer = opened.vocabulary.tokenizer
        self.eos_id, self._named_tokenizer = opened.vocabulary.eos_id, opened.vocabulary.named
        self._sources = list(opened.training.values())
        self._order_sources(config, seed, {name: each.contents for name, each in opened.training.items()}, inherited)
        self._splits = opened.splits
        self._remote = any(is_remote(shard.path) for source in self._sources for shard in source.shards)
        self._packing = (self._end_of_documents(config), chunk) if config.mask_documents else None

        held_out = [Window(index, *place) for index, places in enumerate(opened.held_out.values()) for place in places]
        length = opened.held_out_length
        super().__init__(list(opened.held_out), self._packed(read_windows(held_out, length, self.vocab_size)))

    def _with_details(self, own: Consumed) -> Consumed:
        reserved = {
            shard.content_id: kept * self.seq_len
            for source in self._sources
            for shard, kept in zip(source.shards, source.counts, strict=True)
            if kept < shard.tokens // self.seq_len
        }
        return replace(own, reserved=reserved, splits=self._splits)

    def _end_of_documents(self, config: DataConfig) -> int:
        eos_id = self.eos_id if config.eos_id is None else config.eos_id
        # The Hub is asked only if nothing else says.
        if config.eos_id is None and self.tokenizer and (eos_id is None or not is_hub_name(self.tokenizer)):
            tokenizer = fetched(self.tokenizer)
            eos_id = tokenizer.eos_id if (ending := self._ending(tokenizer)) is None else ending
        if eos_id is None:
            raise InputError("data.mask_documents needs the id that ends a document: set data.eos_id or data.tokenizer")
        if not 0 <= eos_id < self.vocab_size:
            raise InputError(f"data.eos_id is {eos_id}, outside the vocabulary of {self.vocab_size:,}")
        return eos_id

    def _ending(self, tokenizer: Tokenizer) -> int | None:
        """Shards made elsewhere record no EOS, but they end in it."""
        endings = {shard.last_id for source in self._sources for shard in source.shards}
        return endings.pop() if len(endings) == 1 and endings <= tokenizer.special_ids else self.eos_id

    def _packed(self, batch: Batch) -> Batch:
        if self._packing is None:
            return batch
        tokens, real = pack_windows(batch.tokens, *self._packing)
        return Batch(tokens, batch.sources, real=real)

    def _content_identity(self) -> dict[str, str]:
        identity, withheld = {}, []
        for name, source in zip(self.source_names, self._sources, strict=True):
            identity[f"shards of source {name}"] = digest([shard.fingerprint for shard in source.shards])
            withheld += [
                shard.tokens // self.seq_len - kept for shard, kept in zip(source.shards, source.counts, strict=True)
            ]
        if any(withheld):
            identity["data.held_out"] = f"{sum(withheld)} windows of the training shards, {digest(withheld)}"
        if self._packing is not None:
            identity["data.mask_documents"] = "documents end in {}, and start at multiples of {}".format(*self._packing)
        return identity

    def source_digests(self, source: int) -> set[str]:
        """Return what `identity` may hold for a source, which depends on the size of the other sources beside it."""
        shards = self._sources[source].shards
        return {digest([each.fingerprint for each in shards]), digest([each.ends_digest for each in shards])}

    def summary(self, sequences: int) -> list[str]:
        files = [len(source.shards) for source in self._sources]
        sizes = self._sizes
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
        lines.append("held out: {:,} windows of {:,} tokens".format(*self._held_out.tokens.shape))
        if self._packing is not None:
            lines.append(f"documents end in id {self._packing[0]}")
        if (real := self._held_out.real) is not None and real.size:
            count, displaced = len(document_spans(real)) / len(real), 1 - real.mean()
            lines[-1] += f": a held-out window has {count:.1f}, whose padding displaces {displaced:.2%} of its tokens"
        return lines

    def tokenizer_to_keep(self, of_model: KeptTokenizer) -> KeptTokenizer:
        refuse_other_tokenizer(of_model, self.tokenizer)
        # Release 0.2.0 trained models that expect a BOS on shards without one, and those may go on with them.
        shards = (shard for source in self._sources for shard in source.shards)
        if not any(shard.content_id in self.inherited.shard_places for shard in shards):
            self._vocabulary.refuse_other_start(of_model)
        kept = of_model or self.tokenizer
        if kept is None or (isinstance(kept, str) and is_hub_name(kept) and self.tokenizer in (None, kept)):
            return kept
        tokenizer = fetched(kept)
        if of_model and self.tokenizer:
            tokenizer = tokenizer.extended_by(fetched(self.tokenizer))
        if named := self._named_tokenizer:
            tokenizer = tokenizer.extended_by(fetched(named), takes_template=True)
        tokenizer = self._vocabulary.with_start_of(self._sources[0].shards[0], tokenizer)
        eos_id = self._ending(tokenizer)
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
        source, window = self._locate(position)
        return Window(source, *self._sources[source].locate(window))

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
                yield self._packed(self._join(islice(parts, len(pieces))))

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
