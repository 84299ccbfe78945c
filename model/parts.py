"""The parts that a recipe can replace with classes of your own. docs/extending.md shows how.

D is the width, M the number of concepts, S the number of segments, and N the number of codes in each.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..kernels.codes import nearest_codes
from ..settings import one_of, require, suggestion
from .config import ROLES, ModelConfig
from .user_code import class_of, errors_in

if TYPE_CHECKING:
    from .concepts import Concepts


class Part(nn.Module):
    """A module that a recipe can name. Its `Options` are a dataclass, against which the recipe is checked."""

    @dataclass
    class Options:
        pass

    def __init__(self, config: ModelConfig, options: Any = None) -> None:
        super().__init__()
        self.config, self.options = config, options


class Pooling(Part):
    """Makes one state of each chunk. The result is then normalised."""

    def forward(self, chunks: Tensor) -> Tensor:
        """[B, M, chunk, D] -> [B, M, D]"""
        return chunks.mean(2)


class Quantised(NamedTuple):
    #: [B, M, D]: what the concept stack reads, and what the forecast aims at.
    concepts: Tensor
    #: [B, M, S]: each segment's code.
    codes: Tensor
    #: [B, M, S]: the VQ loss is their sum over S, divided by D.
    distances: Tensor


class Quantiser(Part):
    """Finds each segment's nearest code. The concepts go on as they are, and only the codebooks get a gradient."""

    def forward(self, concepts: Tensor, codebooks: Tensor) -> Quantised:
        """From [B, M, D] and [S, N, D / S]."""
        return Quantised(concepts, *nearest_codes(concepts, codebooks))


class Forecast(Part):
    """Makes each segment of the next concept from its codebook, weighted by the scores."""

    def forward(self, states: Tensor, scores: Tensor, codebooks: Tensor) -> Tensor:
        """The concept stack's last states [B, M, D], their scores [B, M, S, N] and the codebooks -> [B, M, D]"""
        shares = scores.softmax(-1) if self.config.merge == "softmax" else scores
        return torch.einsum("bmsn,snd->bmsd", shares, codebooks).flatten(2)


class Activations(NamedTuple):
    """What an added loss can be computed from."""

    #: [B, T]
    tokens: Tensor
    #: [B, T, D]: the states that the output head reads.
    hidden: Tensor
    #: None in a plain model.
    concepts: "Concepts"


class AddedLoss(Part):
    """One more term of the loss. It is averaged over the whole global batch, without the padding."""

    #: What it has a value for: each `token` [B, T], each `concept` [B, M], or each `forecast` [B, M - 1].
    per: ClassVar[str] = "token"

    def __init__(self, config: ModelConfig, options: Any = None) -> None:
        super().__init__(config, options)
        one_of(f"{type(self).__name__}.per", self.per, "token", "concept", "forecast")
        require(config.has_concepts or self.per == "token", f"{type(self).__name__} needs a model with concepts")

    def forward(self, activations: Activations) -> Tensor:
        raise NotImplementedError


PartType = TypeVar("PartType", bound=Part)


def build_part(config: ModelConfig, name: str, built_in: type[PartType], *arguments: Any) -> PartType:
    if (part := config.parts.get(name)) is None:
        return built_in(config, None, *arguments)
    chosen = class_of(part)
    require(
        issubclass(chosen, built_in),
        f"model.parts.{name}: {part.class_name} must extend {built_in.__module__}.{built_in.__name__}"
        + ("" if name in ROLES else suggestion(name, ROLES)),
    )
    options = part.checked_options(chosen.Options, name)
    with errors_in(part.file, chosen.__module__):
        built = chosen(config, options, *arguments)
    for path, parameter in built.named_parameters():
        require(
            parameter.requires_grad,
            f"{part.class_name}.{path} is frozen, and so would not be saved: declare it with decay=False, "
            "and use its .detach() in forward",
        )
    return built


def shaped(result: Tensor, shape: tuple[int, ...], part: nn.Module) -> Tensor:
    """Broadcasting would let some wrong shapes pass in silence."""
    require(
        result.shape == shape, f"{type(part).__name__} must return the shape {list(shape)}, not {list(result.shape)}"
    )
    return result
