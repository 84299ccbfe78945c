"""A drafter beside its frozen target, and the losses that train it: all blocks of a sequence in one pass."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.attention import masked_attention
from ...kernels.backend import widen
from ...kernels.cross_entropy import IGNORE, rows_a_slice
from ..block import Attend
from ..config import ModelConfig
from ..losses import Labels
from ..network import Head, LanguageModel
from ..parameters import declarations
from ..sequence import WholeRows
from ..stack import Taps
from .config import DraftConfig
from .network import Drafter


class Blocks(NamedTuple):
    #: [B, N]: the positions of the anchors.
    anchors: Tensor
    #: [B, N, block]: the positions of their slots, held within the sequence.
    places: Tensor
    #: [B, N, block]: each slot's weight in the loss; 0 where there is no token to predict.
    weights: Tensor


def _scrambled(values: Tensor) -> Tensor:
    """A one-to-one hash of 32-bit numbers, whose multiplications fit int64."""
    values = values & 0xFFFFFFFF
    for _ in range(3):
        values = (values ^ (values >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return values ^ (values >> 16)


def choose_blocks(tokens: Tensor, labels: Labels, draft: DraftConfig, seed: int) -> Blocks:
    """A row's anchors follow from the seed and its own tokens: the same on any rank, device and micro-batch."""
    length = tokens.shape[1]
    positions = torch.arange(length, device=tokens.device)
    salts = _scrambled(_scrambled(positions) + seed % 2**32)
    keys = (_scrambled(tokens + salts) * labels.real).sum(1, keepdim=True)
    counted = labels.targets != IGNORE
    # An anchor always follows a prompt, so none starts its document.
    lots = _scrambled(keys + salts)[:, 1:].masked_fill(~(counted[:, 1:] & labels.real[:, :-1]), -1)
    drawn, before = lots.topk(min(draft.anchors, length - 1))
    slots = torch.arange(draft.block, device=tokens.device)
    places = (before[..., None] + 1 + slots).clamp(max=length - 1)  # the last position has no target
    has_target = counted.gather(1, places.flatten(1)).view(places.shape) & (drawn >= 0)[..., None]
    return Blocks(before + 1, places, has_target.cumprod(2) * torch.exp(-slots / draft.slot_decay))


def _attend(mask: Tensor, query: Tensor, key: Tensor, value: Tensor, _: int | None) -> Tensor:
    return masked_attention(query[:, -mask.shape[2] :], key, value, mask)


class AllBlocks:
    """A slot sees its document's context below its anchor, and all of its own block."""

    is_few = False

    def __init__(self, anchors: Tensor, positions: Tensor, block: int, dtype: torch.dtype) -> None:
        """`positions` [B, T] count from the start of each document."""
        (batch, length), count, own = positions.shape, anchors.shape[1], positions.gather(1, anchors)
        context, slots = (torch.arange(size, device=anchors.device) for size in (length, count * block))
        owners = slots // block
        self.positions = torch.cat([positions, own[:, owners] + slots % block], 1)
        below = (context < anchors[..., None]) & (context >= (anchors - own)[..., None])
        seen = torch.cat([below, (slots[:count, None] == owners).expand(batch, -1, -1)], 2)
        # As numbers, so that all layers share it: each would convert a boolean mask, and keep its own copy.
        self.mask = torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)[:, None, owners]

    def attend(self, layer: int) -> Attend:
        return partial(_attend, self.mask)


class Distilled(NamedTuple):
    #: [N]: each slot's weighted cross-entropy.
    losses: Tensor
    #: [N, K]: its best logits, their tokens, and the probabilities that it should have given those.
    logits: Tensor
    candidates: Tensor
    wanted: Tensor


def distil(
    hidden: Tensor, head: Tensor, teacher: Tensor, weights: Tensor, keep: int, slice_rows: int | None = None
) -> Distilled:
    """The cross-entropy of `hidden` [N, D] against the teacher's states [N, D], or against tokens [N].

    The head is frozen. Logits exist a slice at a time, and each slice's gradient is taken while they are at hand.
    """
    rows = slice_rows or rows_a_slice(len(head), hidden.device.type) // 4  # a slice is held in several forms
    parts, with_gradient = [], torch.is_grad_enabled() and hidden.requires_grad
    with torch.no_grad():
        gradient = torch.zeros_like(hidden)
        for start in range(0, len(hidden), rows):
            span = slice(start, start + rows)
            logs = widen(hidden[span] @ head.T).log_softmax(1)
            if teacher.is_floating_point():
                wanted = widen(teacher[span] @ head.T).softmax(1)
            else:
                wanted = torch.zeros_like(logs).scatter_(1, teacher[span, None], 1.0)
            best, candidates = logs.topk(keep)
            parts.append((-torch.linalg.vecdot(wanted, logs), best, candidates, wanted.gather(1, candidates)))
            if with_gradient:
                gradient[span] = logs.exp_().sub_(wanted).to(head.dtype) @ head
            del logs, wanted  # or two slices would be alive at once
    losses, best, candidates, wanted = (torch.cat(each) for each in zip(*parts, strict=True))
    # This adds zero, and gives the losses their gradient.
    losses = losses + torch.linalg.vecdot(hidden - hidden.detach(), gradient)
    return Distilled(losses * weights, best, candidates, wanted)


class DistillingHead(Head):
    """Sharded weights are whole only within `forward`, so the loss is computed there."""

    def forward(self, hidden: Tensor, teacher: Tensor, weights: Tensor, keep: int) -> Distilled:  # type: ignore[override]
        return distil(hidden, self.weight, teacher, weights, keep)


class DraftTraining(LanguageModel):
    """The target's parameters keep their names and are frozen; the drafter's lie under `drafter`."""

    def __init__(self, config: ModelConfig, draft: DraftConfig) -> None:
        super().__init__(config)
        self.requires_grad_(False)
        del self.head  # modules are prefetched in the order of their making, and it runs last
        self.drafter = Drafter(config, draft)
        self.head = DistillingHead(config, self.embed).requires_grad_(False)
        declarations(self)

    def slots(self, tokens: Tensor, anchors: Tensor, rows: WholeRows | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The slots' final states [B, N, block, D], and the target's embeddings and final states [B, T, D]."""
        taps, rows = Taps(self.drafter.tapped), rows or WholeRows(tokens.shape[1], tokens.device)
        with torch.no_grad():
            embedded = self.embed(tokens)
            final, _ = self.hidden(embedded, taps, rows)
        view = AllBlocks(anchors, rows.positions.expand_as(tokens), self.drafter.config.block, final.dtype)
        forecast = None if taps.forecast is None else _at(taps.forecast, anchors - 1)
        return self.drafter(taps.outputs, _at(embedded, anchors), forecast, view), embedded, final

    def forward(  # type: ignore[override]
        self, tokens: Tensor, labels: Labels, blocks: Blocks, rows: WholeRows | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each row's weighted sum of the slots' cross-entropy, and of the selector's."""
        draft, weights = self.drafter.config, blocks.weights.flatten()
        hidden, embedded, final = self.slots(tokens, blocks.anchors, rows)
        hidden, places = hidden.flatten(0, 2), blocks.places.flatten(1)
        teacher = _at(final if draft.labels == "target" else labels.targets.clamp(min=0), places).flatten(0, 1)
        slots = self.head(hidden, teacher, weights, draft.candidates)

        previous = _at(embedded, places).flatten(0, 1)[:, None]
        scores = slots.logits + self.drafter.selector(hidden, previous, self.embed(slots.candidates))[:, 0]
        selector = -(slots.wanted * scores.log_softmax(1)).sum(1) * weights
        return slots.losses.view(len(tokens), -1).sum(1), selector.view(len(tokens), -1).sum(1)


def _at(values: Tensor, positions: Tensor) -> Tensor:
    return values[torch.arange(len(values), device=values.device)[:, None], positions]
