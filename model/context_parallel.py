"""Rows that several ranks share, each working on a piece of whole chunks.

Attention swaps the sequence for heads and back, as in DeepSpeed-Ulysses (arXiv 2309.14509), and so keeps its windows,
masks and kernels. All else is local, but for the last concept of the piece before.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .block import Attend
from .concepts import Signals
from .sequence import WholeRows


class Piece(NamedTuple):
    """Which part of each row a rank has."""

    number: int
    degree: int
    #: The name of the process group of the ranks that share the rows, which a compiled graph can hold.
    group: str


def _exchange(parts: Tensor, piece: Piece) -> Tensor:
    """This is a functional collective, whose start and wait are two operations that the compiler can move apart."""
    collectives, one_each = torch.ops._c10d_functional, [1] * piece.degree
    return collectives.wait_tensor(collectives.all_to_all_single(parts.contiguous(), one_each, one_each, piece.group))


class _AllToAll(torch.autograd.Function):
    """Sends parts[i] to rank i, and returns what each rank sent here. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, piece: Piece) -> Tensor:
        ctx.piece = piece
        return _exchange(parts, piece)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _exchange(grad, ctx.piece), None


def _to_heads(piece: Piece, *tensors: Tensor) -> tuple[Tensor, ...]:
    """[B, T / pieces, heads, size] -> [B, T, heads / pieces, size], for all of them in one message."""
    dealt = []
    for each in tensors:
        copies = piece.degree // math.gcd(piece.degree, each.shape[2])  # of keys and values with too few heads
        each = each if copies == 1 else each.repeat_interleave(copies, 2)
        dealt.append(each.unflatten(2, (piece.degree, -1)).movedim(2, 0))
    whole = _AllToAll.apply(torch.cat(dealt, 3), piece).transpose(0, 1).flatten(1, 2)
    return whole.split([each.shape[3] for each in dealt], 2)


def _attend(piece: Piece, attend: Attend, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    # The values are a message of their own, so that a compiled block projects them while the first is under way.
    (query, key), (value,) = _to_heads(piece, query, key), _to_heads(piece, value)
    parts = attend(query, key, value, window).unflatten(1, (piece.degree, -1)).transpose(0, 1)
    return _AllToAll.apply(parts, piece).movedim(0, 2).flatten(2, 3)


class RowPieces(WholeRows):
    """This rank's piece of each of some whole rows. All the ranks that share them must do the same with it."""

    def __init__(self, rows: WholeRows, piece: Piece) -> None:
        self.rows, self.piece = rows, piece
        self.positions = self.own(rows.positions).contiguous()

    def attend(self, layer: int) -> Attend:
        return partial(_attend, self.piece, self.rows.attend(layer))

    def of_concepts(self, chunk: int) -> WholeRows:
        return RowPieces(self.rows.of_concepts(chunk), self.piece)

    def as_read(self, signals: Signals) -> Signals:
        """One row for each position, as the routes' kernels know of no concept before a rank's first."""
        rate, stacked = signals.rate, torch.stack([signals.forecast, *signals.raw])
        if (padding := self.rows.holds_padding(rate)) is not None:
            stacked = stacked.masked_fill(self.own(padding), 0)
        before = self._from_neighbour(stacked[:, :, -1:], -1) * (self.piece.number > 0)
        repeated = torch.cat([before, stacked], 2).unsqueeze(3).expand(-1, -1, -1, rate, -1).flatten(2, 3)
        forecast, *raw = repeated[:, :, 1 : 1 + stacked.shape[2] * rate].contiguous()
        return Signals(forecast, raw, 1)

    def _from_all(self, own: Tensor) -> Tensor:
        return _AllToAll.apply(own.expand(self.piece.degree, *own.shape), self.piece)

    def _from_neighbour(self, edge: Tensor, side: int) -> Tensor:
        """It wraps round, so that the first and last ranks build the same graph as the others."""
        return self._from_all(edge)[(self.piece.number + side) % self.piece.degree]

    def own(self, whole: Tensor) -> Tensor:
        return whole.unflatten(1, (self.piece.degree, -1))[:, self.piece.number]

    def whole(self, own: Tensor) -> Tensor:
        return self._from_all(own).transpose(0, 1).flatten(1, 2)

    def following(self, own: Tensor) -> Tensor:
        return torch.cat([own[:, 1:], self._from_neighbour(own[:, :1], 1)], 1)

    def earlier(self, own: Tensor) -> Tensor:
        """A pair belongs to the rank that has its second. `own_pairs` leaves out the one that wraps round."""
        return torch.cat([self._from_neighbour(own[:, -1:], -1), own[:, :-1]], 1)

    def later(self, own: Tensor) -> Tensor:
        return own

    def own_pairs(self, whole: Tensor) -> Tensor:
        return self.own(F.pad(whole, (1, 0)))

    def own_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _to_heads(self.piece, *tensors)

    @property
    def whole_positions(self) -> Tensor:
        return self.rows.positions
