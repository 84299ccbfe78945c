"""The kinds of run: pretraining, adaptation, and training a drafter."""

from ..config import TrainRecipe
from .adaptation import Adaptation
from .drafter import DrafterTraining
from .pretraining import Pretraining
from .task import Task


def task_class(recipe: TrainRecipe) -> type[Task]:
    if recipe.draft.layers is not None:
        return DrafterTraining
    return Pretraining if recipe.adapt.method is None else Adaptation
