"""What a run from before version 3 has read, when only a part of its data can be found."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ..data.config import DataConfig, HeldOutConfig
from ..data.consumed import Consumed
from ..data.order import Interleaving
from ..data.shards.corpus import Corpus
from ..data.shards.listing import training_files
from ..errors import InputError
from ..model.storage.checkpoint import Checkpoint, run_of
from ..model.storage.lineage import unknown_sources
from .recipe import TrainRecipe


def consumed_by_source(stored: Checkpoint, recipe: TrainRecipe, places: list[DataConfig]) -> Consumed:
    """Rebuild the cursor of each source of shards that is in one of these places. The others keep only their names."""
    unknown = {cursor.name: cursor for cursor in unknown_sources(stored).cursors}
    data, position = recipe.data, stored.manifest.position + recipe.train.batch_size
    if data.pairs or not unknown:
        return Consumed(tuple(unknown.values()), position=position)
    drawn, found = _windows_drawn(stored, data, list(unknown), position), Consumed()
    held_out = HeldOutConfig(windows=data.held_out.windows and max(1, data.held_out.windows // len(unknown)))
    for paths in _sources_in(places):
        alone = DataConfig(paths=paths, dtype=data.dtype, seq_len=data.seq_len, held_out=held_out)
        with suppress(InputError):
            corpus = Corpus(alone, recipe.run.seed, recipe.model.vocab_size)
            digests, read = corpus.source_digests(0), corpus.consumed(1)
            for name in [name for name in unknown if stored.manifest.data[f"shards of source {name}"] in digests]:
                cursor = replace(unknown.pop(name), shards=read.cursors[0].shards, drawn=drawn[name])
                found = found.followed_by(replace(read, cursors=(cursor,)))
    tokens = {name: windows * data.seq_len for name, windows in drawn.items()}
    return found.followed_by(Consumed(tuple(unknown.values()), position=position, tokens=tokens))


def _sources_in(places: list[DataConfig]) -> Iterator[list[str]]:
    for place in places:
        yield from filter(None, [place.paths, *place.sources.values()])
        if place.mix:
            with suppress(InputError):
                yield from training_files(place.absolute()).values()


def _windows_drawn(stored: Checkpoint, data: DataConfig, names: list[str], position: int) -> dict[str, int]:
    """Return how many windows each source gave, or an upper bound where that cannot be known.

    Without weights it depends on the sizes of the missing sources, so the run's log is consulted.
    """
    if data.weights:
        return dict(zip(names, Interleaving([data.weights[name] for name in names]).counts(position), strict=True))
    if len(names) == 1 or data.mask_documents:  # The log leaves out the tokens that masks displace.
        return dict.fromkeys(names, position)
    with suppress(OSError, ValueError, KeyError), open(run_of(stored.path) / "metrics.jsonl", "rb") as log:
        for row in map(json.loads, log):
            if row["step"] >= stored.step and f"tokens/{names[0]}" in row:
                return {name: int(row[f"tokens/{name}"]) // data.seq_len for name in names}
    return dict.fromkeys(names, position)
