"""Training a drafter for a frozen model: what it minimises, and what a step of it costs."""

import torch
from torch import nn

from ...model.cost import flops_per_token
from ...model.drafter.config import ARCHITECTURE_KEYS, DraftConfig
from ...model.drafter.distillation import DraftTraining, choose_blocks
from ...model.drafter.network import first_values
from ...model.weights import Weights
from ..objective import Measured, Sequences
from ..recipe import TrainRecipe
from .on_base import TaskOnBase


class DrafterTraining(TaskOnBase):
    fixed_keys = ARCHITECTURE_KEYS
    has_planned_memory = False
    packs_pairs = False  # anchors are drawn by the row

    def __init__(self, recipe: TrainRecipe) -> None:
        super().__init__(recipe)
        with torch.device("meta"):
            self.model = model = DraftTraining(recipe.model, recipe.draft)
        self.drafter = model.drafter
        self.objective = Drafting(recipe.draft, recipe.run.seed)
        self.flops_per_token = drafting_flops(model, recipe.data.seq_len)

    def first_values(self, weights: Weights) -> Weights:
        return first_values(self.model, self.drafter, self.recipe.run.seed, weights)


class Drafting:
    """The slots' cross-entropy, and the path selector's: means over all slots, by their weights."""

    def __init__(self, draft: DraftConfig, seed: int) -> None:
        self.draft, self.seed, self.names = draft, seed, ["draft", "selector"]

    def counts(self, batch: Sequences) -> list[float]:
        return [choose_blocks(batch.tokens, batch.labels, self.draft, self.seed).weights.double().sum().item()] * 2

    def __call__(self, model: nn.Module, batch: Sequences, counts: list[float]) -> Measured:
        blocks = choose_blocks(batch.tokens, batch.labels, self.draft, self.seed)
        slots, selector = model(batch.tokens, batch.labels, blocks, batch.rows())
        terms = torch.stack([slots.sum(), selector.sum()]) / counts[0]
        return Measured(terms[0] + self.draft.selector_weight * terms[1], terms.detach(), slots.detach())


def drafting_flops(model: DraftTraining, seq_len: int) -> float:
    """For one token of the data, counting matmuls with weights and with the keys that a slot can see."""
    target, drafter, draft = model.config, model.drafter, model.drafter.config
    slots = min(draft.anchors, seq_len - 1) * draft.block / seq_len
    head, layers = target.vocab * target.width, len(drafter.blocks)
    frozen = flops_per_token(target, seq_len).total / 3 - 2 * head
    context = 4 * drafter.context.weight.numel() + 6 * layers * 2 * target.width * target.key_width
    matrices = sum(each.numel() for each in drafter.parameters() if each.ndim == 2) - drafter.context.weight.numel()
    attention = 12 * layers * target.query_width * (seq_len / 2 + draft.block)
    heads = (6 if draft.labels == "target" else 4) * head
    return frozen + context + slots * (6 * matrices + attention + heads)
