"""The one description of a sequence that goes down the forward pass.

It tells each stack where its states lie and what they attend to, and each position which concept it reads. Whole
rows are one case, padded on the right or not; the cache (`inference/cache.py`) is another.
"""

from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from ..kernels.attention import attention
from .block import Attend

if TYPE_CHECKING:
    from .concepts import ConceptModel, Concepts, Signals
    from .stack import States


class StackView(Protocol):
    """The sequence as one stack sees it."""

    #: Of the states that it is given, [B or 1, T].
    positions: Tensor
    #: A few tokens are bound by the number of operations, and the routes' plain definitions take fewer.
    is_few: bool

    def attend(self, layer: int) -> Attend: ...


class SequenceView(Protocol):
    @property
    def encoder(self) -> StackView: ...

    @property
    def decoder(self) -> StackView: ...

    def concepts(self, model: "ConceptModel", encoded: "States") -> tuple["Concepts | None", "Signals"]:
        """Runs the concept model on the chunks that are whole, and returns what the decoder's positions read."""


class WholeRows:
    """Each row is one sequence from position 0. Padding on the right needs no mask, as no real position sees it."""

    is_few = False

    def __init__(self, length: int, device: torch.device) -> None:
        self.positions = torch.arange(length, device=device)[None]

    @property
    def encoder(self) -> StackView:
        return self

    decoder = encoder

    def attend(self, layer: int) -> Attend:
        return attention

    def concepts(self, model: "ConceptModel", encoded: "States") -> tuple["Concepts", "Signals"]:
        found = model(encoded, WholeRows(encoded.final.shape[1] // model.config.chunk, self.positions.device))
        return found, found.signals
