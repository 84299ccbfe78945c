"""The losses, as sums with their counts, so that means can be taken over any number of batches."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.backend import widen
from ..kernels.cross_entropy import IGNORE
from ..kernels.pool import whole_chunks
from .concepts import Concepts
from .sequence import WholeRows


class Labels(NamedTuple):
    #: [B, T]: the token that follows each position, or IGNORE.
    targets: Tensor
    #: [B, T]: False at padding, which goes to the right of a document so that it shifts no chunk.
    real: Tensor

    @classmethod
    def of(cls, tokens: Tensor, real: Tensor | None = None, counted: Tensor | None = None) -> "Labels":
        """Next-token labels. `counted` narrows the tokens to be predicted, to a response for example."""
        real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real
        kept = tokens.masked_fill(~(real if counted is None else real & counted), IGNORE)
        return cls(F.pad(kept[:, 1:], (0, 1), value=IGNORE), real)

    def targets_after_next(self) -> Tensor:
        """Padding has none, though a document may follow it."""
        found = torch.full_like(self.targets, IGNORE)
        torch.where(self.real[:, :-1], self.targets[:, 1:], found[:, :-1], out=found[:, :-1])
        return found

    def real_concepts(self, chunk: int) -> tuple[Tensor, Tensor]:
        """The concepts that hold no padding, [B, M], and the forecasts that aim at one, [B, M - 1]."""
        whole = whole_chunks(self.real, chunk).all(2)
        return whole, whole[:, :-1] & whole[:, 1:]

    def counted(self, per: str, chunk: int) -> Tensor:
        """The tokens, concepts or forecasts that a loss sums over."""
        return self.targets != IGNORE if per == "token" else self.real_concepts(chunk)[per == "forecast"]


class Losses(NamedTuple):
    #: The sum of `ntp` + z_weight * `z`, which carries their gradients.
    head: Tensor
    #: Cross-entropy and squared logsumexp at each position, [B, T], without gradients.
    ntp: Tensor
    z: Tensor
    #: The sum of each further term that the model has: `ncp` and `vq`, `mtp`, and the added losses.
    sums: dict[str, Tensor]


def concept_losses(concepts: Concepts, labels: Labels, chunk: int, rows: WholeRows) -> dict[str, Tensor]:
    """Sums over the concepts of mean squared errors: the forecasts', and the nearest codes'."""
    whole, aimed = labels.real_concepts(chunk)
    errors = widen(rows.earlier(concepts.signals.forecast)) - rows.later(concepts.pooled).detach()
    width = errors.shape[-1]
    return {
        "ncp": (errors.square().sum(-1) * rows.own_pairs(aimed)).sum() / width,
        "vq": (concepts.distances.sum(-1) * rows.own(whole)).sum() / width,
    }
