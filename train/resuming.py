"""Which recipes may resume a checkpoint. It reads no data, so a job can be refused before it waits in a queue."""

from dataclasses import replace

from ..model.storage.checkpoint import Checkpoint
from ..settings import require
from .dotted_keys import described
from .history import DELIBERATE_KEYS, PART_KEYS, changed_keys, names_its_parent
from .recipe import TrainRecipe
from .tasks import task_class

#: With the data, these decide what a stored step means.
FIXED_KEYS = (
    *("model.*", "run.seed", "data.seq_len", "optim.name"),
    *("train.batch_size", "train.init_with", "train.start_step", "train.data_offset"),
)


def resumed_recipe(recipe: TrainRecipe, stored: Checkpoint) -> TrainRecipe:
    """With what the run's first start took from its data or its parent."""
    recipe = _without_new_milestones(task_class(recipe).for_resume(recipe, stored), stored)
    model, train = recipe.model, recipe.train
    if train.init_from:
        model = recipe.with_stated_keys(stored.config)
    if model.yarn and stored.config.yarn:
        length = model.yarn.concept_length or stored.config.yarn.concept_length  # a run's own recipe may lack the key
        model = replace(model, yarn=replace(model.yarn, concept_length=length))
    if train.init_with == "progress" and train.data_offset is None:
        train = replace(train, data_offset=stored.manifest.recipe["train"].get("data_offset"))
    return replace(recipe, model=replace(model, vocab_size=model.vocab_size or stored.config.vocab_size), train=train)


def _without_new_milestones(recipe: TrainRecipe, stored: Checkpoint) -> TrainRecipe:
    """A run that began without milestones takes none from a bundled recipe that has gained them since."""
    before, config = TrainRecipe.from_sections(stored.manifest.recipe).checkpoint, recipe.checkpoint
    if before.milestone_every is None and not recipe.is_stated("checkpoint.milestone_every"):
        config = replace(config, milestone_every=None)
    if not before.milestone_before_decay and not recipe.is_stated("checkpoint.milestone_before_decay"):
        config = replace(config, milestone_before_decay=False)
    return replace(recipe, checkpoint=config)


def with_stored_layout(recipe: TrainRecipe, stored: Checkpoint, world: int) -> TrainRecipe:
    """Replace an untyped `auto` in `train.shard_size` and `train.reshard` by the run's setting so far."""
    before, train = TrainRecipe.from_sections(stored.manifest.recipe).train, recipe.train
    if train.reshard == "auto" and not recipe.is_typed("train.reshard"):
        train = replace(train, reshard=before.reshard)
    if (
        train.shard_size == "auto"
        and not recipe.is_typed("train.shard_size")
        and world % before.shards_among(world) == 0
    ):
        train = replace(train, shard_size=before.shard_size)
    return replace(recipe, train=train)


def refuse_changes(recipe: TrainRecipe, stored: Checkpoint) -> None:
    before, run = TrainRecipe.from_sections(stored.manifest.recipe), recipe.run.dir
    fixed = changed_keys(stored, recipe, (*FIXED_KEYS, *task_class(before).fixed_keys, *task_class(recipe).fixed_keys))
    for key in changed_keys(stored, recipe, PART_KEYS):
        del fixed[key]
    if names_its_parent(recipe, stored):
        fixed.pop("train.init_from", None)
    changes = described(fixed)
    if not changes and recipe.batch_number(stored.step) != before.batch_number(stored.step):
        changes = ["train.skip_batches changed for steps that are done"]
    require(
        not changes,
        f"cannot resume {run} with these settings: {'; '.join(changes)}. `ncp train {run}` resumes it as it was; "
        f"for the new ones choose another run.dir, with train.init_from={stored.path} to keep the weights",
    )

    changed = changed_keys(stored, recipe, DELIBERATE_KEYS)
    unasked = described({key: values for key, values in changed.items() if not recipe.is_typed(key)})
    require(
        not unasked,
        f"cannot resume {run}, as this command would change it: {'; '.join(unasked)}. "
        f"`ncp train {run}` resumes it as it was. To change a key, type it on the command line",
    )
    too_late = described({key: values for key, values in changed.items() if not key.startswith("checkpoint.")})
    require(
        stored.step < recipe.train.last_step or not too_late,
        f"{run} is at step {stored.step} already, so no step would have these settings: {'; '.join(too_late)}. "
        "Raise train.steps or train.stop_at, or choose another run.dir",
    )
