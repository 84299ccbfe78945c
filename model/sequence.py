"""The one description of a sequence that goes down the forward pass.

It tells each stack where its states lie and what they attend to, and each position which concept it reads. Whole
rows are one case, padded on the right or not. The others are rows of several documents (`documents.py`), a rank's
piece of each row (`context_parallel.py`), and the cache (`inference/cache.py`).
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

    def of_concepts(self, chunk: int) -> "WholeRows":
        """The same rows as the concept stack sees them."""
        return WholeRows(self.positions.shape[1] // chunk, self.positions.device)

    def concepts(self, model: "ConceptModel", encoded: "States") -> tuple["Concepts", "Signals"]:
        found = model(encoded, self.of_concepts(model.config.chunk))
        return found, self.as_read(found.signals)

    def holds_padding(self, chunk: int) -> Tensor | None:
        """[B, M, 1]: the chunks that must read as zeros, if a real position can read any that holds padding."""
        return None

    def as_read(self, signals: "Signals") -> "Signals":
        return signals

    # The losses reach across positions through these, which take [B, tokens or concepts, ...].

    def own(self, whole: Tensor) -> Tensor:
        """The part of whole rows that this rank works on."""
        return whole

    def whole(self, own: Tensor) -> Tensor:
        return own

    def following(self, own: Tensor) -> Tensor:
        """The value at each next position. The last wraps round."""
        return own.roll(-1, 1)

    def earlier(self, own: Tensor) -> Tensor:
        """Of each pair of neighbours, the first."""
        return own[:, :-1]

    def later(self, own: Tensor) -> Tensor:
        """Of each pair of neighbours, the second."""
        return own[:, 1:]

    def own_pairs(self, whole: Tensor) -> Tensor:
        """As `own`, for values that belong to pairs of neighbours."""
        return whole

    def own_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values as attention gets them: whole rows."""
        return tensors

    @property
    def whole_positions(self) -> Tensor:
        return self.positions
