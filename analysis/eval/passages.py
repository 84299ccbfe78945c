"""Shards, text or a run's held-out set, cut into the windows that a model's loss is measured on."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from ...data.config import DataConfig
from ...data.prefetch import map_ahead
from ...data.shards.listing import find_manifests, manifest_folder, training_files
from ...data.shards.manifest import HELD_OUT_FOLDER
from ...data.shards.shard import Shard
from ...data.shards.sources import Source, evenly_spaced, open_shards
from ...data.shards.vocabulary import Vocabulary, settle_vocabulary
from ...data.tokenize.documents import Selection, find_inputs
from ...data.tokenize.long_text import encode_in_pieces
from ...data.tokenize.tokenizer import Tokenizer
from ...data.tokenize.tokenizer_files import load_tokenizer, refuse_other_tokenizer
from ...model.storage.loading import StoredModel
from ...redaction import redact
from ...settings import require
from ...train.datasets import dataset_of_run, resplit_folder

READ_THREADS = 8
#: Tokens, and the place of the first that is predicted.
Row = tuple[np.ndarray, int]


class Passage(NamedTuple):
    tokens: np.ndarray
    #: The tokens from this place on are predicted.
    first: int
    #: The window or document that it counts as, in the standard error.
    unit: int
    #: Bytes of the text that it accounts for; None where they are not known.
    bytes: int | None
    #: Predicted tokens that stand for no text, and so are left out of bits per byte.
    textless: np.ndarray | None = None


def _windows(rows: Iterable[Row], tokenizer: Tokenizer | None) -> Iterator[Passage]:
    """As in training: each window stands alone, and its first token is given."""
    for unit, (row, first) in enumerate(rows):
        if tokenizer is None:
            yield Passage(row, first, unit, None)
            continue
        textless = np.isin(row[first:], list(tokenizer.special_ids))
        sizes = np.array([len(each) for each in tokenizer.spell(row[first:].tolist(), int(row[first - 1]))], np.int64)
        yield Passage(row, first, unit, int(sizes[~textless].sum()), textless)


def shard_passages(
    path: str, stored: StoredModel, tokenizer: Tokenizer | None, context: int, limit: int | None, dtype: str | None
) -> tuple[str, Iterator[Passage]]:
    """Of a folder from `ncp tokenize`, the held-out split alone. Returns a name that says so."""
    vocab = stored.config.vocab
    config = DataConfig(paths=[path], dtype=dtype)
    config.check()
    (files,) = training_files(config.absolute()).values()
    manifests = find_manifests(files)
    split = [file for file in files if file.startswith(f"{manifest_folder(file)}/{HELD_OUT_FOLDER}/")]
    vocabulary = settle_vocabulary(None, manifests, vocab)
    refuse_other_tokenizer(tokenizer, vocabulary.tokenizer)
    vocabulary.refuse_other_start(tokenizer)
    if tokenizer and not manifests:
        vocabulary = Vocabulary(vocab, tokenizer.name, tokenizer.eos_id)
    require(
        not (split and resplit_folder(stored, manifests)),
        f"{path} has changed since the model was trained on it, so what it holds out now cannot stand for unseen text",
    )
    shards = list(open_shards(split or files, manifests, dtype, vocab).values())
    vocabulary.agreed_with(shards)

    whole = Source(shards, context)
    places: Iterable[tuple[Shard, int]] = (
        whole.spread(limit)
        if limit and whole.windows >= limit
        else islice(((shard, start) for shard in shards for start in range(0, shard.tokens - 1, context)), limit)
    )

    def read(place: tuple[Shard, int]) -> Row:
        shard, start = place
        return shard.read(start, min(context, shard.tokens - start), vocab).astype(np.int64), 1

    name = f"{redact(path)} (held out)" if 0 < len(split) < len(files) else redact(path)
    of_shards = load_tokenizer(vocabulary.tokenizer) if manifests and vocabulary.tokenizer else tokenizer
    return name, _windows(map_ahead(read, places, READ_THREADS, 4 * READ_THREADS), of_shards)


def held_out_passages(
    stored: StoredModel, tokenizer: Tokenizer | None, limit: int | None
) -> dict[str, Iterator[Passage]]:
    """The windows or pairs that the model's run validated on, by source. Under masks, each document stands alone."""
    dataset = dataset_of_run(stored, "give --shards, --text, --suite or --task")
    batch, names = dataset.held_out(0, 1), dataset.held_out_names
    rows: dict[str, dict[int, list[Row]]] = {}
    for row, tokens, first in batch.documents():
        name = "held out" + f": {names[batch.sources[row]]}" * (len(names) > 1)
        rows.setdefault(name, {}).setdefault(row, []).extend([(tokens, first)] * (first < len(tokens)))
    chosen = {name: list(each.values()) for name, each in rows.items()}
    return {
        name: _windows(chain(*(each[index] for index in evenly_spaced(len(each), limit or len(each)))), tokenizer)
        for name, each in chosen.items()
    }


def text_passages(
    path: str, tokenizer: Tokenizer, context: int, limit: int | None, text_field: str
) -> Iterator[Passage]:
    """Predict each token of each document once, after the BOS or else the EOS, in the windows that lm-eval takes."""
    start_id = tokenizer.empty_prompt[-1]
    inputs, _ = find_inputs([path], Selection(text_field), out="")

    def documents() -> Iterator[str]:
        for record in (record for each in inputs for record in each.records()):
            require(not record.fault, f"{record.place}: {record.fault}")
            if record.text.strip():
                yield record.text

    def passages() -> Iterator[Passage]:
        for unit, text in enumerate(islice(documents(), limit)):
            ids = np.fromiter(chain([start_id], chain.from_iterable(encode_in_pieces(tokenizer, text))), np.int64)
            # The model is not asked to predict text that the vocabulary lacks, or that the tokenizer drops.
            kept = min(len(text.encode()), sum(map(len, tokenizer.spell(map(int, ids[1:])))))
            size = None if tokenizer.unknown_id is not None and tokenizer.unknown_id in ids[1:] else kept
            for first in range(1, len(ids), context):
                end = min(first + context, len(ids))
                start = max(end - context - 1, 0)
                yield Passage(ids[start:end], first - start, unit, size and size * (first == 1))

    return passages()
