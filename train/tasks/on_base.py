"""What adaptation and the drafter share: a trained model that they build on, and know by its weights."""

from dataclasses import replace
from pathlib import Path

from ...data.dataset import KeptTokenizer
from ...model.config import ModelConfig
from ...model.storage.base import base_at, keep_weights, weights_digest
from ...model.storage.checkpoint import Checkpoint
from ...model.storage.hub import is_hub_model
from ...model.storage.loading import StoredModel, context_length, open_base, open_model
from ...model.storage.manifest import Base, Manifest
from ..distributed.ranks import Ranks
from ..history import names_its_parent
from ..recipe import TrainRecipe
from .pretraining import refuse_other_architecture
from .task import Say, Task


class TaskOnBase(Task):
    base: Base

    @property
    def needs_base_later(self) -> bool:
        return self.freezes

    @classmethod
    def architecture(cls, recipe: TrainRecipe, parent: StoredModel) -> ModelConfig:
        given = replace(parent.config, mtp=False)
        refuse_other_architecture(recipe.with_stated_keys(given), given, f"this run takes {parent.path} as it is")
        return given

    def branch(self, parent: StoredModel, tokenizer: KeptTokenizer, ranks: Ranks, say: Say) -> None:
        self.base, self.frozen_values = ranks.from_leader(lambda: self._identify(parent)), self.first_values(parent)

    def _identify(self, parent: StoredModel) -> Base:
        name, run = str(self.recipe.train.init_from), Path(str(self.recipe.run.dir))
        if self.needs_base_later and not is_hub_model(name):
            keep_weights(parent, run)
        # The Hub's cache names a model's folder after its commit.
        hub_name = f"{name.partition('@')[0]}@{parent.path.name}" if is_hub_model(name) else None
        base = Base(weights_digest(parent.config, parent), hub_name=hub_name, context=context_length(parent))
        return base_at(base, parent.path, run)

    def resume(self, stored: Checkpoint, tokenizer: KeptTokenizer, ranks: Ranks, say: Say) -> None:
        assert stored.manifest.base is not None
        recipe, self.base = self.recipe, stored.manifest.base
        new_place = None if names_its_parent(recipe, stored) else recipe.train.init_from
        if new_place or self.freezes:
            path = ranks.from_leader(lambda: open_base(stored, new_place).path)
            with ranks.together():
                self.frozen_values = self.first_values(open_model(path))
            self.base = base_at(self.base, path, Path(str(recipe.run.dir)))

    def add_to(self, manifest: Manifest) -> Manifest:
        return replace(manifest, base=self.base)
