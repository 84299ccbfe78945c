"""Prompt and response pairs to batches, in the order that shards have: a function of the seed and the position.

Each pair has a row of its own, from position 0 and padded on the right, so batching never shifts its chunks.
"""

import hashlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from itertools import count
from operator import attrgetter

import numpy as np

from ...errors import InputError
from ..config import DataConfig
from ..consumed import Consumed, Cursor, pair_ids_of
from ..dataset import Batch, DataSet, KeptTokenizer, share, short_count
from ..shards.sources import HOLD_OUT_ONE_IN, weighted
from ..tokenize.tokenizer import Tokenizer
from ..tokenize.tokenizer_files import fetched, load_tokenizer
from .reading import ENCODING_VERSION, Notes, Pair, PairReader

#: The entry of a checkpoint's `data` that has the version of the encoding, from version 2 on.
ENCODING = "version of the pairs' encoding"


class _Source:
    """Pairs in three arrays, which are quick to send to other ranks."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.ids = np.concatenate([pair.ids for pair in pairs])
        self.starts = np.cumsum([0, *(len(pair.ids) for pair in pairs)], dtype="<i8")
        self.prompt_lengths = np.array([pair.prompt_length for pair in pairs], "<i8")

    def __len__(self) -> int:
        return len(self.prompt_lengths)

    def __getitem__(self, index: int) -> Pair:
        return Pair(self.ids[self.starts[index] : self.starts[index + 1]], int(self.prompt_lengths[index]))

    def digest(self) -> str:
        parts = self.ids, self.starts, self.prompt_lengths
        return hashlib.sha256(b"".join(hashlib.sha256(part.data).digest() for part in parts)).hexdigest()[:16]


class Pairs(DataSet):
    """The pairs of a recipe. `tokenizer` is the model's, for when `data.tokenizer` is unset."""

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        vocab_size: int | None,
        tokenizer: KeptTokenizer,
        version: int = ENCODING_VERSION,
        inherited: Consumed | None = None,
    ) -> None:
        config.check()
        self.inherited = inherited or Consumed()
        tokenizer = fetched(tokenizer) if tokenizer else None
        if config.tokenizer and version > 1:
            named = load_tokenizer(config.tokenizer)
            tokenizer = named.standing_in_for(tokenizer) if tokenizer else named.for_pretraining()
        if tokenizer is None:
            raise InputError("data.pairs needs a tokenizer, and the model has none: set data.tokenizer")
        self.vocab_size = vocab_size or tokenizer.size
        if tokenizer.size > self.vocab_size:
            raise InputError(f"the model has {self.vocab_size:,} ids, but {tokenizer.name} has {tokenizer.size:,}")
        if tokenizer.eos_id is None:
            raise InputError(
                f"{tokenizer.name} has no EOS token to end responses; set data.tokenizer to a folder that names one"
            )
        self.eos_id, self._version = tokenizer.eos_id, version

        configs = weighted(dict(sorted(config.pairs.items())), config.weights)
        self.source_names = list(configs)
        self._notes = {source: Notes() for source in configs}
        training, held_out = self._read(config, reader := PairReader(tokenizer, config.seq_len, version))
        # A model that learns special tokens in its prompts must be given them when it generates.
        self.tokenizer = replace(tokenizer, special_in_prompts=True) if reader.encoder.marked else tokenizer
        self._sources = [_Source(pairs) for pairs in training]
        self.remote_facts = {}
        self._counted = 0, [0] * len(configs)
        self._pair_ids = [pair_ids_of(pairs) for pairs in training]
        contents = {name: [(each.digest(), len(each))] for name, each in zip(configs, self._sources, strict=True)}
        self._order_sources(config, seed, contents, self.inherited)
        rows = [(index, pair) for index, pairs in enumerate(held_out) for pair in pairs]
        super().__init__(self.source_names, self._batch(rows))

    def _read(self, config: DataConfig, reader: PairReader) -> tuple[list[list[Pair]], list[list[Pair]]]:
        """The training and held-out pairs of each source. No prompt is among both."""
        most = config.held_out.windows and max(1, config.held_out.windows // len(self.source_names))
        key_of = attrgetter("prompt_key" if self._version > 2 else "token_key")
        whole, held_out = [], []
        for name, notes in self._notes.items():
            source, key = config.pairs[name], f"data.pairs.{name}"
            whole.append(reader.read(source, key, notes))
            if source.held_out and most:
                files = replace(source, paths=source.held_out, subset=None, split=None, revision=None)
                candidates = self.inherited.with_new_prompts(reader.read(files, key, notes))
                held_out.append(sorted(candidates, key=key_of)[:most])
            else:
                candidates = self.inherited.with_new_prompts(whole[-1])
                held_out.append(_withhold(candidates, min(most, max(1, len(whole[-1]) // HOLD_OUT_ONE_IN)), key_of))
        unseen = {each for pairs in held_out for pair in pairs for each in (key_of(pair), pair.token_key)}
        training = [[pair for pair in pairs if unseen.isdisjoint((key_of(pair), pair.token_key))] for pairs in whole]
        for name, pairs, left in zip(self.source_names, whole, training, strict=True):
            self._notes[name].counts["not trained on, as the prompt is held out"] = len(pairs) - len(left)
            if not left or (most and not unseen):
                from_what = " from those that the model was trained on" if self.inherited.pairs else ""
                raise InputError(
                    f"data.pairs.{name} has too few distinct prompts to keep held-out ones apart{from_what}: "
                    "add pairs, or set data.held_out.windows=0"
                )
        return training, held_out

    def _read_elsewhere(self, source: int, start: Cursor) -> Callable[[np.ndarray], np.ndarray] | None:
        return self.inherited.pair_test(self._pair_ids[source])

    def _with_details(self, own: Consumed) -> Consumed:
        return own.with_pairs(self._pair_ids)

    def added_ids(self) -> list[int]:
        """Return the ids of the added tokens and stop tokens that occur in the training pairs."""
        candidates = np.array(sorted({*self.tokenizer.added, *self.tokenizer.stop_ids}))
        return candidates[np.any([np.isin(candidates, source.ids) for source in self._sources], axis=0)].tolist()

    def _content_identity(self) -> dict[str, str]:
        sources = zip(self.source_names, self._sources, strict=True)
        encoding = {ENCODING: str(self._version)} if self._version > 1 else {}
        return encoding | {f"data.pairs.{name}": each.digest() for name, each in sources}

    def summary(self, sequences: int) -> list[str]:
        lines = []
        for name, source, read in zip(self._notes, self._sources, self._interleaving.counts(sequences), strict=True):
            tokens = len(source.ids)
            lines.append(
                f"{name}: {len(source):,} pairs, {short_count(tokens)} tokens "
                f"({1 - source.prompt_lengths.sum() / tokens:.0%} in responses), {read / len(source):.4g} epochs"
            )
            lines += [f"  {line}" for line in self._notes[name].lines()]
        return [*lines, f"held out: {len(self._held_out.tokens):,} pairs"]

    def pair(self, position: int) -> tuple[int, Pair]:
        """The pair at this position of the order, with the index of its source."""
        source, row = self._locate(position)
        return source, self._sources[source][row]

    def tokenizer_to_keep(self, of_model: KeptTokenizer) -> Tokenizer:
        return self.tokenizer

    def tokens_in(self, position: int, rows: int) -> int:
        return sum(len(self.pair(each)[1].ids) for each in range(position, position + rows))

    def tokens_by_source(self, position: int) -> dict[str, int]:
        """It counts on from the position last asked for."""
        start, totals = self._counted if self._counted[0] <= position else (0, [0] * len(self._sources))
        for index, pair in map(self.pair, range(start, position)):
            totals[index] += len(pair.ids)
        self._counted = position, totals
        return dict(zip(self.source_names, totals, strict=True))

    def batches(self, position: int, batch_size: int, rank: int, world: int) -> Generator[Batch, None, None]:
        rows = range(batch_size)[share(batch_size, rank, world)]
        for first in count(position, batch_size):
            yield self._batch([self.pair(first + row) for row in rows])

    def _batch(self, rows: Sequence[tuple[int, Pair]]) -> Batch:
        tokens = np.full((len(rows), self.seq_len), self.eos_id, np.int64)
        for row, (_, pair) in zip(tokens, rows, strict=True):
            row[: len(pair.ids)] = pair.ids
        responses = np.array([(pair.prompt_length, len(pair.ids)) for _, pair in rows], np.int64).reshape(-1, 2)
        return Batch(tokens, np.array([index for index, _ in rows], np.int64), responses)


def _withhold(pairs: list[Pair], most: int, key_of: Callable[[Pair], bytes]) -> list[Pair]:
    """All the pairs of some prompts, chosen by their hashes: neither the seed nor the order of the rows matters."""
    by_prompt: dict[bytes, list[Pair]] = {}
    for pair in pairs:
        by_prompt.setdefault(key_of(pair), []).append(pair)
    chosen: list[Pair] = []
    for key in sorted(by_prompt):
        if len(chosen) + len(by_prompt[key]) <= most:
            chosen += by_prompt[key]
    return chosen
