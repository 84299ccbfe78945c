"""Opens a recipe's data, and the data that a stored run held out."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ..data.config import DataConfig, HeldOutConfig, is_data_set, is_remote
from ..data.consumed import Consumed
from ..data.dataset import DataSet, KeptTokenizer
from ..data.pairs.pairs import ENCODING, Pairs
from ..data.shards.corpus import Corpus
from ..data.shards.manifest import HELD_OUT_FOLDER, Manifest
from ..data.shards.sources import resplit_among, resplit_error
from ..data.tokenize.tokenizer_files import is_hub_name
from ..errors import InputError
from ..model.storage.checkpoint import Checkpoint, run_of
from ..model.storage.lineage import lineage_of
from ..model.storage.loading import StoredModel, open_model
from ..model.storage.manifest import Lineage
from ..model.storage.tokenizer import tokenizer_of
from ..settings import require
from .folder import RunFolder
from .history import own_checkpoint
from .partial_data import consumed_by_source
from .recipe import TrainRecipe


def kept_tokenizer(stored: StoredModel) -> KeptTokenizer:
    return stored.tokenizer if is_hub_name(stored.tokenizer or "") else tokenizer_of(stored)


def open_dataset(
    recipe: TrainRecipe,
    tokenizer: KeptTokenizer = None,
    resumed: Checkpoint | None = None,
    remote_facts: dict[str, Any] | None = None,
    inherited: Consumed | None = None,
) -> DataSet:
    """`tokenizer` is that of the model that the run starts from. A `resumed` run reads its data as it did before.

    A new branch gives what its ancestors have read as `inherited`.
    """
    given = recipe.data, recipe.run.seed, recipe.model.vocab_size
    if inherited is None and resumed is not None:
        inherited = inherited_by(resumed)
    if not recipe.data.pairs:
        return Corpus(*given, remote_facts, recipe.model.chunk, inherited)
    if resumed is None:
        return Pairs(*given, tokenizer, inherited=inherited)
    return Pairs(*given, tokenizer, int(resumed.manifest.data.get(ENCODING, 1)), inherited=inherited)


def inherited_by(stored: Checkpoint) -> Consumed | None:
    """Return what a run took as already read at its start. Before version 3, a branch took nothing."""
    return stored.manifest.lineage.consumed if stored.manifest.lineage else None


def open_branch_dataset(
    recipe: TrainRecipe, parent: StoredModel, tokenizer: KeptTokenizer, lineage: Lineage
) -> DataSet:
    """Under `train.init_with=progress`, pairs are encoded as the parent's were."""
    if isinstance(parent, Checkpoint) and recipe.train.init_with == "progress" and parent.data_config().pairs:
        return open_dataset(recipe, tokenizer, parent, inherited=lineage.consumed)
    return open_dataset(recipe, tokenizer, inherited=lineage.consumed)


def lineage_for(recipe: TrainRecipe, parent: StoredModel) -> Lineage:
    """Return what a branch inherits, with the position in its own order at which it takes over."""
    lineage = lineage_of(parent, partial(consumed_by_older_run, data=recipe.data))
    consumed, train = lineage.consumed, recipe.train
    if not consumed.shard_places and (train.init_with == "progress" or train.start_step):
        consumed = Consumed()  # Nothing is known but the position, which holds only in the same order.
    if train.init_with != "progress":
        # A model with no record, such as a released one, is taken to have read the data up to `train.start_step`.
        position = train.start_step * train.batch_size if consumed.cursors else 0
        consumed = replace(consumed, position=position, tokens={})
    return replace(lineage, consumed=consumed)


def consumed_by_older_run(stored: Checkpoint, data: DataConfig | None = None) -> Consumed:
    """Open the data of a checkpoint that has no record of it: where it was if that is local, or else at `data`."""
    recipe, own = TrainRecipe.from_sections(stored.manifest.recipe), stored.data_config()
    if own.held_out.names_shards:  # which take nothing from training, and may be gone
        own = replace(own, held_out=HeldOutConfig(windows=0))
    is_local = not own.has_remote_shards and not any(
        is_data_set(path) for each in own.pairs.values() for path in each.paths
    )
    configs = [own] if is_local else []
    if data is not None:
        keys = "paths", "sources", "mix", "mix_base", "mix_tokenizer", "pairs"
        configs.append(replace(own, **{key: getattr(data, key) for key in keys}))
    for config in configs:
        with suppress(InputError):
            tokenizer = kept_tokenizer(stored) if config.pairs else None
            facts = RunFolder(run_of(stored.path)).remote_facts()
            dataset = open_dataset(replace(recipe, data=config), tokenizer, stored, facts)
            if dataset.identity() == stored.manifest.data:
                return dataset.consumed(stored.manifest.position + recipe.train.batch_size)
    return consumed_by_source(stored, replace(recipe, data=own), configs)


def with_data_offset(recipe: TrainRecipe, parent: Checkpoint) -> TrainRecipe:
    """Place the next batch of a branch with `train.init_with=progress` where its parent stopped."""
    if recipe.train.data_offset is not None:
        return recipe
    read = parent.manifest.position + parent.manifest.recipe["train"]["batch_size"]
    offset = read - recipe.batch_number(parent.step) * recipe.train.batch_size
    return replace(recipe, train=replace(recipe.train, data_offset=offset or None))


def as_it_would_start(recipe: TrainRecipe) -> TrainRecipe:
    """Return the recipe with the `train.data_offset` that a run of it has, for looking at its batches."""
    if recipe.train.init_with != "progress" or recipe.train.data_offset is not None:
        return recipe
    if own := own_checkpoint(recipe):
        return replace(recipe, train=replace(recipe.train, data_offset=own.manifest.recipe["train"].get("data_offset")))
    source = str(recipe.train.init_from)
    parent = open_model(Path(source)) if os.path.exists(source) else None
    return with_data_offset(recipe, parent) if isinstance(parent, Checkpoint) else recipe


def dataset_of(recipe: TrainRecipe) -> DataSet:
    """For looking at a recipe without running it. A run that has saved reads as it did, and needs no parent."""
    source, own = recipe.train.init_from, own_checkpoint(recipe)
    if own is not None:
        recipe = replace(recipe, model=own.config) if source else recipe
        return open_dataset(recipe, kept_tokenizer(own) if recipe.data.pairs else None, own)
    if not source or not (recipe.data.pairs or os.path.exists(source)):
        return open_dataset(recipe)
    parent = open_model(source, recipe.train.trust_code)
    # Pairs are encoded by the parent's tokenizer, and under document masks its chunks decide where documents start.
    model = parent.config if recipe.data.pairs else replace(recipe.model, chunk=parent.config.chunk)
    tokenizer = kept_tokenizer(parent) if recipe.data.pairs else None
    return open_branch_dataset(replace(recipe, model=model), parent, tokenizer, lineage_for(recipe, parent))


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


def refuse_unrecorded_resplit(data: DataConfig, parent: Checkpoint) -> None:
    """Refuse to validate on the split of a folder that has changed since a run from before version 3 read it.

    Later checkpoints record their corpora, and opening the branch's data checks those.
    """
    if parent.manifest.consumed or not data.held_out.windows or data.held_out.names_shards:
        return
    folders = [place for place in training_places(data) if os.path.isdir(os.path.join(place, HELD_OUT_FOLDER))]
    is_all_there = all(map(os.path.exists, training_places(parent.data_config())))
    if is_all_there and (changed := _changed_folder(parent, folders)):
        raise resplit_error(changed)


def resplit_folder(stored: StoredModel, manifests: dict[str, Manifest]) -> str | None:
    """Return one of these folders whose held-out split the model or an ancestor may have trained on.

    That happens when a corpus is tokenized again with a larger share held out.
    """
    return resplit_among(manifests, lineage_of(stored).consumed) or _changed_folder(stored, manifests)


def _changed_folder(stored: StoredModel, folders: Iterable[str]) -> str | None:
    """Return one of these folders that has changed since the model, or an ancestor that is still there, read it."""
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
