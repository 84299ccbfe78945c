"""What a run minimises: named terms, each a mean over the whole global batch."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..kernels.cross_entropy import IGNORE
from ..model.config import ModelConfig
from ..model.context_parallel import Piece, RowPieces
from ..model.documents import PackedRows, sent
from ..model.losses import Labels
from ..model.sequence import WholeRows
from ..model.user_code import class_of
from .config import LossConfig


class Sequences(NamedTuple):
    tokens: Tensor
    labels: Labels
    #: For rows of several documents, `labels.real` as it stays on the host.
    packing: Tensor | None = None
    #: The part of each row that this rank works on, if not all. Tokens and labels are whole either way.
    piece: Piece | None = None

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Sequences":
        """On the host, with another choice of rows or columns."""
        tokens, labels = function(self.tokens), Labels(*map(function, self.labels))
        return Sequences(tokens, labels, None if self.packing is None else labels.real, self.piece)

    def split(self, rows: int) -> list["Sequences"]:
        return [self.mapped(itemgetter(slice(start, start + rows))) for start in range(0, len(self.tokens), rows)]

    def to(self, device: torch.device) -> "Sequences":
        tokens, *labels = (sent(each, device) for each in (self.tokens, *self.labels))
        return self._replace(tokens=tokens, labels=Labels(*labels))

    def rows(self) -> WholeRows:
        """Their description for the forward pass."""
        device, length = self.tokens.device, self.tokens.shape[1]
        rows = WholeRows(length, device) if self.packing is None else PackedRows(self.packing, device)
        return rows if self.piece is None else RowPieces(rows, self.piece)


class Measured(NamedTuple):
    #: This micro-batch's part of the global loss.
    loss: Tensor
    #: Its part of each term's global mean, without gradients.
    terms: Tensor
    #: Each row's sum of the first term, without gradients.
    rows: Tensor


class Objective(Protocol):
    #: The first term is the one that runs are judged by.
    names: list[str]

    def counts(self, batch: Sequences) -> list[float]:
        """How many items each term sums over. The batch is on the host."""

    def __call__(self, model: nn.Module, batch: Sequences, counts: list[float]) -> Measured:
        """`counts` are those of the global batch, and at least 1."""


class LanguageModelling:
    """NTP + z * z-loss + alpha * NCP + beta * VQ, and the model's multi-token prediction and added losses."""

    def __init__(self, model: ModelConfig, weights: LossConfig) -> None:
        self.chunk, self.z_weight = model.chunk, weights.z
        #: Each term beyond the next token's, with its weight and what it is a mean over.
        self.terms = {"ncp": (weights.ncp, "forecast"), "vq": (weights.vq, "concept")} if model.has_concepts else {}
        self.terms |= {"mtp": (weights.mtp, "")} if model.mtp else {}
        for name in model.added_losses:
            self.terms[name] = weights.added.get(name, 1.0), class_of(model.parts[name]).per
        self.names = ["ntp", "z", *self.terms]

    def counts(self, batch: Sequences) -> list[float]:
        labels, kinds = batch.labels, ["token", "token", *(per for _, per in self.terms.values())]
        masks = {
            per: labels.counted(per, self.chunk) if per else labels.targets_after_next() != IGNORE for per in {*kinds}
        }
        return torch.stack([masks[per].sum() for per in kinds]).double().tolist()

    def __call__(self, model: nn.Module, batch: Sequences, counts: list[float]) -> Measured:
        losses = model(batch.tokens, batch.labels, self.z_weight, batch.rows())
        loss = losses.head / counts[0]
        terms = [losses.ntp.sum() / counts[0], losses.z.sum() / counts[0]]
        for (name, (weight, _)), count in zip(self.terms.items(), counts[2:], strict=True):
            terms.append(losses.sums[name] / count)
            loss = loss + weight * terms[-1]
        return Measured(loss, torch.stack(terms).detach(), losses.ntp.sum(1))
