"""The one interface between the trainer and a kind of run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from torch import nn

from ...data.dataset import DataSet, HeldOutSet, KeptTokenizer
from ...model.config import ModelConfig
from ...model.storage.checkpoint import Checkpoint
from ...model.storage.loading import StoredModel
from ...model.storage.manifest import Manifest
from ...model.weights import Weights
from ..distributed.ranks import Ranks
from ..monitoring.validation import Validator
from ..objective import Objective, Sequences
from ..recipe import TrainRecipe

Say = Callable[[str], None]
Measurement = Callable[[], dict[str, float]]


class Task(ABC):
    """All that is particular to a kind of run. The loop, sharding, checkpoints and resuming are the same for each."""

    #: Recipe keys that a resume may not change, beside those of every run.
    fixed_keys: ClassVar[tuple[str, ...]] = ()

    #: Whether `ncp plan`'s estimate of memory bounds what it needs.
    has_planned_memory: ClassVar[bool] = True

    #: Whether its loss stays the same when pairs share a row.
    packs_pairs: ClassVar[bool] = True

    #: On the meta device. Parameters that need no gradient are frozen: never saved, and filled again on a resume.
    model: nn.Module
    objective: Objective
    flops_per_token: float
    #: The values of the frozen parameters, once `branch` or `resume` has found them.
    frozen_values: Weights | None = None

    def __init__(self, recipe: TrainRecipe) -> None:
        """The recipe's model section must be settled."""
        self.recipe = recipe

    @classmethod
    @abstractmethod
    def architecture(cls, recipe: TrainRecipe, parent: StoredModel) -> ModelConfig:
        """That of a run which starts from this model."""

    @classmethod
    def for_branch(cls, recipe: TrainRecipe, dataset: DataSet) -> TrainRecipe:
        """Return the recipe with the values that a new run derives from its parent's architecture and its data."""
        return recipe

    @classmethod
    def for_resume(cls, recipe: TrainRecipe, stored: Checkpoint) -> TrainRecipe:
        """Return the recipe with the values that `for_branch` derived when the run began."""
        return recipe

    @abstractmethod
    def first_values(self, weights: StoredModel) -> Weights:
        """Of all of `model`, in a run that starts from this model."""

    @property
    def freezes(self) -> bool:
        return not all(parameter.requires_grad for parameter in self.model.parameters())

    def branch(self, parent: StoredModel, tokenizer: KeptTokenizer, ranks: Ranks, say: Say) -> None:  # noqa: B027
        """Called on all ranks when the run starts from `train.init_from`."""

    def resume(self, stored: Checkpoint, tokenizer: KeptTokenizer, ranks: Ranks, say: Say) -> None:  # noqa: B027
        """Called on all ranks when the run goes on from its own checkpoint."""

    def begin(self, held_out: Validator, validator_of: Callable[[HeldOutSet], Validator], say: Say) -> None:
        """Called once `model` has its values, before the first step of this start."""
        self.held_out = held_out

    def lr_multipliers(self, step: int) -> dict[str, float]:
        """Of the schedule's learning rate at a step, for the parameters that do not take it as it is."""
        return {}

    def validate(self) -> dict[str, float]:
        losses = self.held_out.losses(self.model) if self.held_out.windows else {}
        return {f"val/{name}": value for name, value in losses.items()}

    def inspections(self, step: int, sample: Sequences) -> list[Measurement]:
        """Further measurements that are due at this step. `sample` is a row of its batch."""
        return []

    def add_to(self, manifest: Manifest) -> Manifest:
        """What it needs again on a resume."""
        return manifest
