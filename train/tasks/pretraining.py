"""Training all of a language model, from scratch or from another."""

from dataclasses import asdict, replace
from functools import partial

from torch import nn

from ...data.dataset import KeptTokenizer
from ...model.config import ModelConfig
from ...model.cost import flops_per_token
from ...model.parameters import InitialWeights
from ...model.storage.loading import StoredModel, context_length
from ...model.user_code import class_of
from ...model.weights import Inheriting, Weights, build_empty
from ...settings import require
from ..config import TrainRecipe, described, differences, flat, is_due
from ..distributed.ranks import Ranks
from ..monitoring.attention_stats import attention_stats
from ..objective import LanguageModelling, Sequences
from .task import Measurement, Say, Task

#: Settings that any weights can be run with.
ADJUSTABLE = ("window", "full_attention_every", "last_layer_full", "rope_base", "yarn", "norm_eps", "merge", "parts")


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
    fixed_keys = ("train.init_from",)

    def __init__(self, recipe: TrainRecipe) -> None:
        super().__init__(recipe)
        self.model, self.objective = build_empty(recipe.model), LanguageModelling(recipe.model, recipe.loss)
        self.flops_per_token = flops_per_token(recipe.model, recipe.data.seq_len).total

    @classmethod
    def architecture(cls, recipe: TrainRecipe, parent: StoredModel) -> ModelConfig:
        given, wanted = parent.config, recipe.with_stated_keys(parent.config)
        if wanted.yarn and not given.yarn and not recipe.is_stated("model.yarn.original_length"):
            wanted.yarn.original_length = context_length(parent)
        possible = replace(given, mtp=given.mtp and wanted.mtp, **{key: getattr(wanted, key) for key in ADJUSTABLE})
        refuse_other_architecture(wanted, possible, f"the weights of {parent.path} do not fit the recipe's model")
        return wanted

    def first_values(self, weights: StoredModel) -> Weights:
        parts = tuple(path for path, module in self.model.named_modules() if self._is_the_users(module))

        def source(name: str) -> str | None:
            return None if name.startswith(parts) and not weights.holds(name) else name

        return Inheriting(weights, InitialWeights(self.model, self.recipe.run.seed), source)

    def _is_the_users(self, module: nn.Module) -> bool:
        return any(type(module) is class_of(part) for part in self.recipe.model.parts.values())

    def branch(self, parent: StoredModel, tokenizer: KeptTokenizer, ranks: Ranks, say: Say) -> None:
        if new := [name for name, _ in self.model.named_parameters() if not parent.holds(name)]:
            say(f"{len(new)} tensor(s) are not in that model and start afresh, such as {new[0]}.")
