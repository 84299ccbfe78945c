"""An adapted run read as a whole model: its base, with what was trained in place or merged in."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..weights import Weights, parameter_shapes
from .checkpoint import WEIGHTS, Checkpoint

#: From peft's names for the parts of a LoRA layer. The layer computes base + scale * B A.
LORA_BASE, LORA_A, LORA_B = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"
#: The parameter of the embedding or the head that is added to the rows of `adapt.tokens`.
TOKEN_UPDATES = "token_updates"


def is_adapted(stored: Checkpoint) -> bool:
    return stored.manifest.recipe.get("adapt", {}).get("method") in ("vq", "lora")


class Adapted(Checkpoint):
    def __init__(self, path: Path, open_base: Callable[[Checkpoint], Weights]) -> None:
        super().__init__(path)
        self._open_base, self._lock = open_base, threading.Lock()
        self._base: Weights | None = None
        #: The manifest digests of the checkpoints that are being opened on top of this one.
        self.descendants: frozenset[str] = frozenset()

    def base(self) -> Weights:
        """Found and checked on first use, since that reads all of it."""
        with self._lock:
            self._base = self._base or self._open_base(self)
            return self._base

    def holds(self, name: str) -> bool:
        return name in parameter_shapes(self.config)

    def rows(self, name: str, shape: Sequence[int], start: int, stop: int, kind: str = WEIGHTS) -> Tensor:
        """Frozen tensors keep the base's type. Merged ones are float32, as bf16 would round a small update away."""
        trained, layer = self.manifest.shapes[WEIGHTS], name.removesuffix(".weight")
        if kind != WEIGHTS or name in trained:
            return super().rows(name, shape, start, stop, kind)
        frozen = self.base().rows(name, shape, start, stop)
        if (updates := f"{layer}.{TOKEN_UPDATES}") in trained:
            places = torch.tensor(self.manifest.recipe["adapt"]["tokens"]) - start
            is_inside = (places >= 0) & (places < stop - start)
            values = super().rows(updates, trained[updates], 0, len(places))
            return frozen.float().index_add(0, places[is_inside], values[is_inside])
        if layer + LORA_A not in trained:
            return frozen
        rank = trained[layer + LORA_A][0]
        down = super().rows(layer + LORA_A, (rank, shape[1]), 0, rank)
        up = super().rows(layer + LORA_B, (shape[0], rank), start, stop)
        # In float64, so that the last bit does not depend on which rows were asked for, and a digest can cover it.
        return frozen.double().addmm(up.double(), down.double(), alpha=self.manifest.recipe["adapt"]["scale"]).float()
