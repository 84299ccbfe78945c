"""Training all of a language model, from scratch or from another."""

from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import ClassVar

from torch import nn

from ...data.dataset import KeptTokenizer
from ...model.config import ModelConfig
from ...model.cost import flops_per_token
from ...model.parameters import InitialWeights
from ...model.storage.loading import StoredModel, context_length
from ...model.user_code import class_of
from ...model.weights import Inheriting, Weights, build_empty
from ...settings import require
from ..config import is_due
from ..distributed.ranks import Ranks
from ..dotted_keys import described, differences, flat
from ..monitoring.attention_stats import attention_stats
from ..objective import LanguageModelling, Sequences
from ..recipe import TrainRecipe
from .task import Measurement, Say, Task

#: Settings that any weights can be run with.
ADJUSTABLE = (
    "window",
    "full_attention_every",
    "last_layer_full",
    "rope_base",
    "yarn",
    "llama3_rope",
    "norm_eps",
    "merge",
    "parts",
    "export_type",
)


def refuse_other_architecture(wanted: ModelConfig, given: ModelConfig, reason: str) -> None:
    changes = described(differences(*(flat(asdict(each), "model.") for each in (given, wanted))))
    require(not changes, f"{reason}: {'; '.join(changes)}. Leave those keys out of the command and of your recipe")


class LanguageModelTask(Task):
    """A task whose model is a `LanguageModel`, which can be probed."""

    def inspections(self, step: int, sample: Sequences) -> list[Measurement]:
        log, held_out = self.recipe.log, self.held_out
        due: list[Measurement] = []
        if held_out.can_probe and (step == self.recipe.train.steps or is_due(step, log.probe_every)):
            due.append(partial(held_out.probes, self.model))
        if is_due(step, log.attention_every):
            due.append(partial(attention_stats, self.model, self.objective, sample, held_out.ranks.device))
        return due


class Pretraining(LanguageModelTask):
    fixed_keys: ClassVar[tuple[str, ...]] = ("train.init_from",)
    adjustable: ClassVar[tuple[str, ...]] = ADJUSTABLE

    def __init__(self, recipe: TrainRecipe) -> None:
        super().__init__(recipe)
        self.model, self.objective = build_empty(recipe.model), LanguageModelling(recipe.model, recipe.loss)
        self.flops_per_token = flops_per_token(recipe.model, recipe.data.seq_len).total

    @classmethod
    def architecture(cls, recipe: TrainRecipe, parent: StoredModel) -> ModelConfig:
        return cls.adjusted(parent.config, recipe, parent)

    @classmethod
    def adjusted(cls, given: ModelConfig, recipe: TrainRecipe, parent: StoredModel) -> ModelConfig:
        """With the user's `model` keys, which must fit the parent's weights."""
        wanted = recipe.with_stated_keys(given)
        if wanted.yarn and not given.yarn and not recipe.is_stated("model.yarn.original_length"):
            wanted.yarn.original_length = context_length(parent)
        possible = replace(given, mtp=given.mtp and wanted.mtp, **{key: getattr(wanted, key) for key in cls.adjustable})
        refuse_other_architecture(wanted, possible, f"the weights of {parent.path} do not fit the recipe's model")
        return wanted

    def first_values(self, weights: StoredModel) -> Weights:
        return Inheriting(weights, InitialWeights(self.model, self.recipe.run.seed), partial(self.source_in, weights))

    def source_in(self, parent: StoredModel, name: str) -> str | None:
        """A parameter's name in the parent, or None if it is new."""
        return None if name.startswith(self._paths_of_parts) and not parent.holds(name) else name

    @cached_property
    def _paths_of_parts(self) -> tuple[str, ...]:
        return tuple(path for path, module in self.model.named_modules() if self._is_the_users(module))

    def _is_the_users(self, module: nn.Module) -> bool:
        return any(type(module) is class_of(part) for part in self.recipe.model.parts.values())

    def branch(self, parent: StoredModel, tokenizer: KeptTokenizer, ranks: Ranks, say: Say) -> None:
        if new := [name for name, _ in self.model.named_parameters() if self.source_in(parent, name) is None]:
            say(f"{len(new)} tensor(s) are not in that model and start afresh, such as {new[0]}.")
