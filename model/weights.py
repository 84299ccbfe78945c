"""Weights as rows: the one way in which initial values, checkpoints and model folders are read."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from .config import ModelConfig
from .network import LanguageModel
from .parameters import InitialWeights


class Weights(Protocol):
    def rows(self, name: str, shape: Sequence[int], start: int, stop: int) -> Tensor:
        """Rows start to stop of the parameter with this name and whole shape."""


class Inheriting:
    """A parent's weights where `source` gives a parameter's name in them, and elsewhere the declared first values."""

    def __init__(self, parent: Weights, new: InitialWeights, source: Callable[[str], str | None]) -> None:
        self.parent, self.new, self.source = parent, new, source

    def rows(self, name: str, shape: Sequence[int], start: int, stop: int) -> Tensor:
        source = self.source(name)
        return (self.parent if source else self.new).rows(source or name, shape, start, stop)


def build_empty(config: ModelConfig) -> LanguageModel:
    """A model on the meta device, which takes no memory."""
    with torch.device("meta"):
        return LanguageModel(config)


def parameter_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in build_empty(config).named_parameters()}


@torch.no_grad()
def fill(model: nn.Module, weights: Weights) -> None:
    for name, parameter in model.named_parameters():
        parameter.copy_(weights.rows(name, parameter.shape, 0, len(parameter)))


def new_model(
    config: ModelConfig, seed: int = 0, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> LanguageModel:
    """An untrained model, with the weights that a run of this seed starts from."""
    model = build_empty(config).to(dtype).to_empty(device=device)
    fill(model, InitialWeights(model, seed))
    return model
