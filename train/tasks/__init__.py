"""The kinds of run: pretraining, a graft, adaptation, and training a drafter."""

import os

from ...errors import InputError
from ...model.config import ModelConfig
from ...model.storage.hub import is_hub_model
from ...model.storage.loading import peek_at_model
from ...settings import require
from ..history import own_checkpoint
from ..recipe import TrainRecipe
from .adaptation import Adaptation
from .drafter import DrafterTraining
from .graft import Graft
from .pretraining import Pretraining
from .task import Task


def task_class(recipe: TrainRecipe) -> type[Task]:
    if recipe.draft.layers is not None:
        return DrafterTraining
    if recipe.graft.is_set:
        return Graft
    return Pretraining if recipe.adapt.method is None else Adaptation


def architecture_from_parent(recipe: TrainRecipe) -> ModelConfig | None:
    """For planning; None without a parent at hand. The Hub is asked only about one that the user has named."""
    source = recipe.train.init_from
    if source and (own := own_checkpoint(recipe)):  # A run that has saved no longer needs its parent.
        return recipe.with_stated_keys(own.config)
    if source and (os.path.exists(source) or (is_hub_model(source) and recipe.is_stated("train.init_from"))):
        try:
            parent = peek_at_model(source, recipe.train.trust_code)
        except InputError:
            if os.path.exists(source) or recipe.graft.is_set:
                raise
            return None
        return task_class(recipe).architecture(recipe, parent)
    require(not recipe.graft.is_set, f"a graft takes its size from its base, and there is no model at {source}")
    return None
