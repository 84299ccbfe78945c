"""Adding routes, a concept stack or both to a trained plain model, which at first computes what it did."""

import re
from dataclasses import replace

from ...data.dataset import KeptTokenizer
from ...model.config import ModelConfig
from ...model.storage.checkpoint import Checkpoint
from ...model.storage.loading import StoredModel
from ...model.storage.manifest import Manifest
from ...settings import require
from ..distributed.ranks import Ranks
from ..graft_config import GraftConfig
from ..recipe import TrainRecipe
from .pretraining import ADJUSTABLE, Pretraining
from .task import Say

#: The paper's segments are this wide.
SEGMENT_WIDTH = 128
_SHAPE = ("grafted", "routes", "encoder_layers", "concept_layers")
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
            plain = replace(base, encoder_layers=0, concept_layers=0, routes="none", grafted=False)
            asked = grafted(replace(plain, decoder_layers=base.encoder_layers + base.decoder_layers), recipe.graft)
            require(
                all(getattr(asked, key) == getattr(base, key) for key in _SHAPE),
                f"the graft section is not that of {parent.path}, and a new graft needs a plain model "
                "and train.init_with=weights",
            )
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

    def branch(self, parent: StoredModel, tokenizer: KeptTokenizer, ranks: Ranks, say: Say) -> None:
        super().branch(parent, tokenizer, ranks, say)
        added = [name for name in self.names if name not in self.new and self.source_in(parent, name) is None]
        earlier = parent.manifest.added_to_base if isinstance(parent, Checkpoint) and parent.config.grafted else []
        self._note_added(added + earlier)
        if self.recipe.model.grafted and self.recipe.graft.frozen_steps >= self.recipe.train.steps:
            say(f"The base stays frozen throughout, as graft.frozen_steps is {self.recipe.graft.frozen_steps}.")

    def resume(self, stored: Checkpoint, tokenizer: KeptTokenizer, ranks: Ranks, say: Say) -> None:
        self._note_added(stored.manifest.added_to_base)

    def _note_added(self, names: list[str]) -> None:
        self.added_to_base = names
        self.new |= {name: self._multiplier_of_new(name) for name in names}

    def add_to(self, manifest: Manifest) -> Manifest:
        return replace(manifest, added_to_base=self.added_to_base)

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
