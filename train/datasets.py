"""Opens a recipe's data, and the data that a stored run held out."""

import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ..data.config import DataConfig, is_remote
from ..data.dataset import DataSet, KeptTokenizer
from ..data.pairs.pairs import ENCODING, Pairs
from ..data.shards.corpus import Corpus
from ..data.tokenize.tokenizer_files import is_hub_name
from ..errors import InputError
from ..model.storage.checkpoint import Checkpoint, run_of
from ..model.storage.loading import StoredModel, open_model, peek_at_model
from ..model.storage.tokenizer import tokenizer_of
from ..settings import require
from .folder import RunFolder
from .recipe import TrainRecipe


def kept_tokenizer(stored: StoredModel) -> KeptTokenizer:
    return stored.tokenizer if is_hub_name(stored.tokenizer or "") else tokenizer_of(stored)


def open_dataset(
    recipe: TrainRecipe,
    tokenizer: KeptTokenizer = None,
    resumed: Checkpoint | None = None,
    remote_facts: dict[str, Any] | None = None,
) -> DataSet:
    """`tokenizer` is that of the model that the run starts from. A `resumed` run reads its data as it did before."""
    given = recipe.data, recipe.run.seed, recipe.model.vocab_size
    if not recipe.data.pairs:
        return Corpus(*given, remote_facts, recipe.model.chunk)
    if resumed is None:
        return Pairs(*given, tokenizer)
    return Pairs(*given, tokenizer, int(resumed.manifest.data.get(ENCODING, 1)))


def dataset_of(recipe: TrainRecipe) -> DataSet:
    """For looking at a recipe without running it. Pairs are encoded by the model that it starts from."""
    if not (recipe.data.pairs and recipe.train.init_from):
        parent = recipe.data.mask_documents and recipe.train.init_from
        if parent and os.path.exists(parent):  # its chunks decide where documents start
            chunk = peek_at_model(parent, recipe.train.trust_code).config.chunk
            recipe = replace(recipe, model=replace(recipe.model, chunk=chunk))
        return open_dataset(recipe)
    stored = open_model(recipe.train.init_from, recipe.train.trust_code)
    return open_dataset(replace(recipe, model=stored.config), kept_tokenizer(stored))


def held_out_digest(stored: Checkpoint) -> str | None:
    """Version 1 kept it in the run folder alone."""
    return stored.manifest.held_out or RunFolder(run_of(stored.path)).about().get("held_out")


def dataset_of_run(stored: StoredModel, advice: str) -> DataSet:
    """The data of a checkpoint's run, for its held-out set. Text that has changed since may have been trained on."""
    if not isinstance(stored, Checkpoint):
        raise InputError(f"{stored.path} is not from a run, so it has no held-out set: {advice}")
    recipe = replace(TrainRecipe.from_sections(stored.manifest.recipe), data=stored.data_config())
    require(recipe.data.held_out.windows, f"the run held nothing out: {advice}")
    try:
        dataset = open_dataset(recipe, kept_tokenizer(stored), stored, RunFolder(run_of(stored.path)).remote_facts())
    except InputError as error:
        raise InputError(f"cannot open the run's data ({error}): {advice}") from None
    recorded = held_out_digest(stored)
    is_same = dataset.held_out_identity() == recorded if recorded else dataset.identity() == stored.manifest.data
    require(is_same, f"{changed_since(recipe.data)}: {advice}")
    return dataset


def training_places(data: DataConfig) -> set[str]:
    return {os.path.realpath(each) for each in chain(data.paths, *data.sources.values()) if not is_remote(each)}


def resplit_folder(stored: StoredModel, folders: Iterable[str]) -> str | None:
    """One of these that the model or an ancestor trained on, and whose held-out split it may since have read.

    That happens when a folder is tokenized again with another share held out.
    """
    places, seen = set(map(os.path.realpath, folders)), set()
    while isinstance(stored, Checkpoint) and stored.manifest.sha256 not in seen:
        seen.add(stored.manifest.sha256)
        recipe = replace(TrainRecipe.from_sections(stored.manifest.recipe), data=stored.data_config())
        if shared := places & training_places(recipe.data):
            try:
                now = open_dataset(recipe, None, stored, RunFolder(run_of(stored.path)).remote_facts())
            except InputError:
                return min(shared)
            holds_out = recipe.data.held_out.windows and not recipe.data.held_out.names_shards
            has_its_split = holds_out and now.held_out_identity() == held_out_digest(stored)
            if not has_its_split and now.identity() != stored.manifest.data:
                return min(shared)
        try:
            stored = open_model(Path(stored.locate(recipe.train.init_from or os.devnull)))
        except InputError:  # it has no parent, or that is gone
            break
    return None


def changed_since(data: DataConfig) -> str:
    held_out = data.held_out
    places = [*held_out.paths, *held_out.sources, held_out.mix, *data.paths, *data.sources, data.mix, *data.pairs]
    return (
        f"the data ({', '.join(filter(None, places))}) has changed since the run, "
        "so what it holds out now may have been trained on"
    )
