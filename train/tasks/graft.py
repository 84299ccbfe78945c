"""Adding routes, a concept stack or both to a trained plain model, which at first computes what it did."""

import re
from dataclasses import replace

from ...model.config import ModelConfig
from ...model.storage.loading import StoredModel
from ...settings import require
from ..config import TrainRecipe
from ..graft_config import GraftConfig
from .pretraining import ADJUSTABLE, Pretraining

#: The paper's segments are this wide.
SEGMENT_WIDTH = 128
#: What a plain model has, under its names in a grafted one.
_OF_THE_BASE = ("embed.", "head.", "encoder.blocks.", "decoder.stack.blocks.", "decoder.norm.", "mtp.")


def grafted(base: ModelConfig, graft: GraftConfig) -> ModelConfig:
    depth, routes = base.decoder_layers, graft.routes or "all"
    concept_layers = max(depth // 4, 1) if graft.concept_layers is None else graft.concept_layers
    if not concept_layers:
        return base if routes == "none" else replace(base, routes="within", grafted=True)
    after = graft.after or depth // 2
    require(0 < after < depth, f"graft.after ({after}) must leave the encoder and the decoder some of {depth} layers")
    divisors = (count for count in range(1, base.width + 1) if base.width % count == 0)
    return replace(
        base,
        encoder_layers=after,
        concept_layers=concept_layers,
        decoder_layers=depth - after,
        routes=routes,
        segments=min(divisors, key=lambda count: abs(count - max(base.width / SEGMENT_WIDTH, 4))),
        last_layer_full=base.last_layer_full is not False,
        grafted=True,
    )


class Graft(Pretraining):
    fixed_keys = ("train.init_from", "graft.routes", "graft.concept_layers", "graft.after")
    adjustable = (*ADJUSTABLE, "segments", "codes", "chunk", "init_std")

    def __init__(self, recipe: TrainRecipe) -> None:
        super().__init__(recipe)
        self.names = [name for name, _ in self.model.named_parameters()]
        #: The multiplier of each new parameter's learning rate.
        self.new = {name: self._multiplier_of_new(name) for name in self.names if not name.startswith(_OF_THE_BASE)}

    @classmethod
    def architecture(cls, recipe: TrainRecipe, parent: StoredModel) -> ModelConfig:
        base = parent.config
        if recipe.train.init_with != "weights":  # a branch of a run that has its graft already
            require(base.grafted or grafted(base, recipe.graft) == base, "a new graft needs train.init_with=weights")
            return Pretraining.architecture(recipe, parent)
        require(
            not base.has_concepts and base.routes == "none",
            f"a graft needs a plain model, and {parent.path} has routes or concepts already. "
            "To train on from it, set the graft section's keys to null",
        )
        return cls.adjusted(grafted(base, recipe.graft), recipe, parent)

    def source_in(self, parent: StoredModel, name: str) -> str | None:
        if parent.config.grafted:
            return super().source_in(parent, name)
        if name in self.new:
            return None
        if match := re.match(r"(encoder|decoder\.stack)\.blocks\.(\d+)(.*)", name):
            layer = int(match[2]) + self.recipe.model.encoder_layers * (match[1] != "encoder")
            renamed = f"decoder.stack.blocks.{layer}{match[3]}"
            return renamed if parent.holds(renamed) else None  # a block of the user's may have more
        return name

    def lr_multipliers(self, step: int) -> dict[str, float]:
        """While the base is frozen its optimiser state still fills, so that it is ready when the base starts."""
        graft, warmup = self.recipe.graft, max(self.recipe.optim.warmup_steps, 1)
        if not self.recipe.model.grafted:
            return {}
        of_base = min(max(step - graft.frozen_steps, 0) / warmup, 1) if graft.frozen_steps else 1
        return {name: self.new.get(name, of_base) for name in self.names}

    def _multiplier_of_new(self, name: str) -> float:
        """A route among the base's layers adds up a change for each layer below it, so it takes smaller steps."""
        model, multiplier = self.recipe.model, self.recipe.graft.lr_multiplier
        if name.startswith(("encoder.routers.", "decoder.stack.routers.")) and not name.endswith(".first"):
            return multiplier / (model.encoder_layers if name.startswith("encoder.") else model.decoder_layers)
        return multiplier
