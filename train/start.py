"""How a run starts: it resumes from its own checkpoint, branches from another model, or begins from nothing."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..data.dataset import DataSet, KeptTokenizer
from ..errors import InputError
from ..model.parameters import InitialWeights
from ..model.storage.checkpoint import Checkpoint
from ..model.storage.loading import StoredModel, context_length, open_model
from ..model.storage.manifest import Cost, History, Lineage, Masked
from ..model.user_code import trust
from ..model.weights import Weights
from ..settings import require
from .checkpoint import newest_sound, verify
from .datasets import (
    held_out_digest,
    kept_tokenizer,
    lineage_for,
    open_branch_dataset,
    open_dataset,
    refuse_unrecorded_resplit,
    with_data_offset,
)
from .distributed.ranks import Ranks
from .dotted_keys import described
from .folder import RunFolder
from .history import changed_keys, continued, cost_of, history_of
from .recipe import TrainRecipe
from .resuming import refuse_changes, resumed_recipe, with_stored_layout
from .tasks import task_class
from .tasks.task import Say, Task


@dataclass
class Start:
    #: With the model's architecture and vocabulary settled.
    recipe: TrainRecipe
    task: Task
    dataset: DataSet
    tokenizer: KeptTokenizer
    #: The values of the parameters that are trained.
    weights: Weights
    history: History
    step: int
    tokens: int
    seconds: float = 0.0
    #: Where the optimiser's state comes from, if it does not start empty.
    optimizer: Checkpoint | None = None
    #: The run's own checkpoint, and newer ones that are damaged.
    resumed: Checkpoint | None = None
    damaged: list[Path] = field(default_factory=list)
    masked: Masked | None = None
    #: It is None for a run that began before checkpoints recorded one.
    lineage: Lineage | None = field(default_factory=Lineage)


def refuse_branch_in_place(recipe: TrainRecipe) -> None:
    source = recipe.train.init_from
    require(
        not (source and Path(source).resolve().is_relative_to(os.path.realpath(str(recipe.run.dir)))),
        f"train.init_from lies inside run.dir ({recipe.run.dir}); a branch needs a run.dir of its own",
    )


def find_start(recipe: TrainRecipe, folder: RunFolder, ranks: Ranks, say: Say) -> Start:
    """Changes nothing of an earlier start's, so a refusal leaves the run as it was."""
    same_parts = all(each == recipe.model.parts for each in ranks.gather(recipe.model.parts))
    with ranks.together():
        require(same_parts, "the ranks have different code for model.parts: was a file edited while they started?")
    stored, damaged = newest_sound(folder, recipe.train.last_step, ranks, say)
    if stored is not None:
        return replace(_resume(recipe, stored, folder, ranks, say), damaged=damaged)
    if recipe.train.init_from:
        return _branch(recipe, ranks, say)
    recipe, dataset = _with_dataset(recipe, ranks, lambda: open_dataset(recipe))
    tokenizer = ranks.from_leader(lambda: dataset.tokenizer_to_keep(None))
    return _from_first_step(recipe, dataset, tokenizer, None, Cost())


def _with_dataset(recipe: TrainRecipe, ranks: Ranks, opening: Callable[[], DataSet]) -> tuple[TrainRecipe, DataSet]:
    with ranks.together():
        recipe.check_ranks(ranks.world)
    dataset = ranks.from_leader(opening)
    recipe = replace(recipe, model=replace(recipe.model, vocab_size=dataset.vocab_size))
    with ranks.together():
        recipe.check()
    return recipe, dataset


def _from_first_step(
    recipe: TrainRecipe, dataset: DataSet, tokenizer: KeptTokenizer, parent: StoredModel | None, inherited: Cost
) -> Start:
    task, step = task_class(recipe)(recipe), recipe.train.start_step
    tokens = dataset.tokens_in(0, step * recipe.train.batch_size)  # they count as done, and cost nothing
    weights = task.first_values(parent) if parent else InitialWeights(task.model, recipe.run.seed)
    history = History(inherited.plus(-tokens, task.flops_per_token, 0))
    return Start(recipe, task, dataset, tokenizer, weights, history, step, tokens)


def _tokens_so_far(stored: Checkpoint, dataset: DataSet) -> int:
    if stored.manifest.tokens is not None:
        return stored.manifest.tokens
    return dataset.tokens_in(0, stored.step * stored.manifest.recipe["train"]["batch_size"])


def _data_changes(stored: Checkpoint, dataset: DataSet) -> list[str]:
    old, new = stored.manifest.data, dataset.identity()
    return [f"{key} changed" for key in sorted(old | new) if old.get(key) != new.get(key)]


def _resume(recipe: TrainRecipe, stored: Checkpoint, folder: RunFolder, ranks: Ranks, say: Say) -> Start:
    with ranks.together():
        if recipe.train.trust_code:
            trust(stored.config, stored.path)
        recipe = with_stored_layout(resumed_recipe(recipe, stored), stored, ranks.world)
        refuse_changes(recipe, stored)
    tokenizer = ranks.from_leader(lambda: kept_tokenizer(stored))
    recipe, dataset = _with_dataset(
        recipe, ranks, lambda: open_dataset(recipe, tokenizer, stored, folder.remote_facts())
    )
    with ranks.together():
        changes = _data_changes(stored, dataset) + described(changed_keys(stored, recipe, ("model.vocab_size",)))
        if not changes and held_out_digest(stored) not in (None, dataset.held_out_identity()):
            held_out = described(changed_keys(stored, recipe, ("data.held_out.*",)))
            changes = ["the held-out windows changed", *held_out]
        require(
            not changes,
            f"cannot resume {folder.path} with other data: {'; '.join(changes)}. "
            f"Undo that, or start a new run.dir, with train.init_from={stored.path} to keep the weights",
        )
    if tokenizer is None or changed_keys(stored, recipe, ("data.tokenizer",)):
        tokenizer = ranks.from_leader(lambda: dataset.tokenizer_to_keep(tokenizer))
    task = task_class(recipe)(recipe)
    task.resume(stored, tokenizer, ranks, say)
    counts = stored.step, _tokens_so_far(stored, dataset), stored.manifest.seconds
    start = Start(recipe, task, dataset, tokenizer, stored, continued(stored, recipe), *counts, stored, stored)
    return replace(start, masked=stored.manifest.masked, lineage=stored.manifest.lineage)


def _branch(recipe: TrainRecipe, ranks: Ranks, say: Say) -> Start:
    train = recipe.train
    path = ranks.from_leader(lambda: open_model(str(train.init_from), train.trust_code).path)
    with ranks.together():
        parent = open_model(path, train.trust_code)
        recipe = replace(recipe, model=task_class(recipe).architecture(recipe, parent))
        _check_parent(recipe, parent)
    say(f"Starting from {path}, with its architecture and tokenizer.")
    goes_on = parent if isinstance(parent, Checkpoint) and train.init_with == "progress" else None
    if goes_on:
        recipe = with_data_offset(recipe, goes_on)
    of_parent = ranks.from_leader(lambda: kept_tokenizer(parent))
    lineage = ranks.from_leader(lambda: lineage_for(recipe, parent))
    recipe, dataset = _with_dataset(recipe, ranks, lambda: open_branch_dataset(recipe, parent, of_parent, lineage))
    tokenizer = ranks.from_leader(lambda: dataset.tokenizer_to_keep(of_parent))
    inherited = ranks.from_leader(lambda: cost_of(parent))
    recipe = task_class(recipe).for_branch(recipe, dataset)
    start = replace(_from_first_step(recipe, dataset, tokenizer, parent, inherited), lineage=lineage)
    if isinstance(parent, Checkpoint):
        verify(parent, ranks, with_optimizer=train.init_with != "weights")
        start.optimizer = None if train.init_with == "weights" else parent
        start.history = replace(start.history, hardware=history_of(parent).hardware)
        if goes_on:
            with ranks.together():
                _go_on_from(parent, start)
        ranks.from_leader(lambda: refuse_unrecorded_resplit(recipe.data, parent))
    _say_if_too_long(recipe, context_length(parent), say)
    identity = parent.manifest.sha256 if isinstance(parent, Checkpoint) else inherited.since_digest
    start.history = replace(start.history, parent=identity, context=_inherited_context(recipe, parent))
    start.task.branch(parent, tokenizer, ranks, say)
    return start


def _inherited_context(recipe: TrainRecipe, parent: StoredModel) -> int:
    """Return the parent's context, unless the branch takes back some of the YaRN stretching that it relies on."""
    before, now = parent.config.yarn, recipe.model.yarn
    if before and (factor := now.factor if now else 1) < before.factor:
        return min(context_length(parent), int(before.original_length * factor))
    return context_length(parent)


def _say_if_too_long(recipe: TrainRecipe, trained: int, say: Say) -> None:
    yarn, length = recipe.model.yarn, recipe.data.seq_len
    if length > max(trained, yarn.factor * yarn.original_length if yarn else 0):
        factor = length / (yarn.original_length if yarn else trained)
        say(f"That model knows {trained:,} positions, not {length:,}. model.yarn.factor={factor:g} stretches them.")


def _check_parent(recipe: TrainRecipe, parent: StoredModel) -> None:
    init_with = recipe.train.init_with
    if init_with == "weights":
        return
    if not isinstance(parent, Checkpoint):
        raise InputError(f"train.init_with={init_with} needs a checkpoint, and {parent.path} is a model")
    require(parent.has_optimizer, f"{parent.path} has lost its optimiser files, so it needs train.init_with=weights")
    name = parent.manifest.recipe["optim"]["name"]
    require(name == recipe.optim.name, f"optim.name is {recipe.optim.name}, but {parent.path} has the state of {name}")


def _go_on_from(parent: Checkpoint, start: Start) -> None:
    """Take over the parent's step and its counts of tokens and seconds."""
    recipe, before = start.recipe, TrainRecipe.from_sections(parent.manifest.recipe)
    changes = described(changed_keys(parent, recipe, ("run.seed",)))
    if recipe.batch_number(parent.step) != before.batch_number(parent.step):
        changes.append("train.skip_batches changed for steps that are done")
    require(
        not changes,
        f"train.init_with=progress goes on in the data of {parent.path}, but {'; '.join(changes)}. "
        "Undo that, or use train.init_with=optimizer",
    )
    steps = recipe.train.steps
    require(parent.step < steps, f"train.steps ({steps}) must be beyond the step of {parent.path}")
    start.step, start.tokens = parent.step, _tokens_so_far(parent, start.dataset)
    # The parent's own cost already lacks what its masks spared.
    start.seconds, start.masked = (
        parent.manifest.seconds,
        parent.manifest.masked and replace(parent.manifest.masked, spared=0),
    )
    inherited = cost_of(parent).plus(-start.tokens, start.task.flops_per_token, -start.seconds)
    recorded = "model.*", "train.batch_size", "data.seq_len", "data.weights.*"
    start.history = replace(continued(parent, recipe, recorded), inherited=inherited)
