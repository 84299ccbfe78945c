"""What document masks take from a run's counts: tokens that padding displaces, and attention that is not computed."""

from collections.abc import Sequence

import numpy as np

from ..data.dataset import Batch, DataSet
from ..data.packing import document_spans
from ..model.cost import attention_flops, flops_per_token
from ..model.storage.manifest import Masked
from .recipe import TrainRecipe


class MaskTally:
    """Both depend on the text, so each rank counts its own rows, and the step's message adds them up."""

    def __init__(self, recipe: TrainRecipe, dataset: DataSet, so_far: Masked | None) -> None:
        self.model, self.sources = recipe.model, dataset.source_names
        self.is_used = recipe.data.mask_documents and not recipe.data.pairs
        self.so_far = (so_far or Masked()) if self.is_used else None
        self.unmasked = flops_per_token(recipe.model, recipe.data.seq_len) if self.is_used else None

    def counts(self, batch: Batch | None) -> list[float]:
        """The work that is spared, in tokens' worth, and each source's displaced tokens."""
        if batch is None or batch.real is None or self.unmasked is None:
            return [0.0] * (1 + len(self.sources)) * self.is_used
        lengths = np.diff(document_spans(batch.real)[:, 1:])
        spared = self.unmasked.attention * lengths.sum() - attention_flops(self.model, lengths)
        displaced = np.bincount(batch.sources, (~batch.real).sum(1), len(self.sources))
        return [spared / self.unmasked.total, *displaced.tolist()]

    def add(self, totals: Sequence[float]) -> int:
        """Takes a step's counts over all ranks, and returns its displaced tokens."""
        if self.so_far is None:
            return 0
        spared, *counts = totals
        displaced = {name: self.displaced(name) + int(count) for name, count in zip(self.sources, counts, strict=True)}
        self.so_far = Masked(displaced, self.so_far.spared + spared)
        return int(sum(counts))

    def displaced(self, source: str) -> int:
        return self.so_far.displaced.get(source, 0) if self.so_far else 0

    @property
    def spared(self) -> float:
        return self.so_far.spared if self.so_far else 0
