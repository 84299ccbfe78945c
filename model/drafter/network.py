"""The drafter: a few blocks that read a target's states and propose a block of tokens in one pass.

An *anchor* is the newest token, which the target has not yet processed. Its block has one *slot* for each
proposal: slot j sits at the anchor's position + j, and predicts the token after that position.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...kernels.backend import wide_dtype, widen
from ..block import Attend, Block, Layer
from ..config import ModelConfig
from ..parameters import InitialWeights, constant, linear, normal, parameter, rms_norm
from ..rope import Rope, rope_tables
from ..sequence import StackView
from ..weights import Inheriting, Weights
from .config import DraftConfig, evenly_spaced

#: The names of a drafter's parameters start with this in a checkpoint.
PREFIX = "drafter."
#: The most by which a slot can change its local mixer's weights.
MIXER_REACH = 0.1


class LocalMixer(nn.Module):
    """y_j = k0 * x_j + k1 * x_(j-1) within each block; slot 0 stands in for its own predecessor."""

    def __init__(self, target: ModelConfig, draft: DraftConfig) -> None:
        super().__init__()
        self.block, self.group, width = draft.block, draft.mixer_group, target.width
        self.own = parameter(width, init=constant(1))
        self.previous = parameter(width, init=constant(0))
        self.narrow = linear(width, draft.mixer_rank, normal(target.matrix_std), muon=True)
        self.adapt = linear(draft.mixer_rank, 2 * width // draft.mixer_group, constant(0), muon=True)

    def forward(self, x: Tensor) -> Tensor:
        slots = x.reshape(-1, self.block, x.shape[-1] // self.group, self.group)
        before = torch.cat([slots[:, :1], slots[:, :-1]], 1)
        by_own, by_previous = self.adapt(self.narrow(x)).tanh().view(*slots.shape[:2], 2, -1, 1).unbind(2)
        own = self.own.view(-1, self.group).add(by_own, alpha=MIXER_REACH)
        previous = self.previous.view(-1, self.group).add(by_previous, alpha=MIXER_REACH)
        return torch.addcmul(own * slots, previous, before).view(x.shape)


class DraftBlock(Block):
    def __init__(self, target: ModelConfig, draft: DraftConfig, number: int) -> None:
        super().__init__(target, None, Layer("drafter", number, None))
        self.mixers = nn.ModuleList(LocalMixer(target, draft) for _ in range(4))
        if draft.concept:
            self.concept_norm = rms_norm(target.width, target.norm_eps)
            self.concept_gate = parameter(target.width, init=constant(0))

    def forward(  # type: ignore[override]
        self, x: Tensor, rope: Rope, attend: Attend, context: Tensor, forecast: Tensor | None
    ) -> Tensor:
        if forecast is not None:
            concept = self.concept_gate.tanh() * self.concept_norm(forecast)
            x = (x.unflatten(1, (forecast.shape[1], -1)) + concept[:, :, None]).flatten(1, 2)
        into_attention, from_attention, into_feed_forward, from_feed_forward = self.mixers
        if self.config.pre_norm:
            attended = self.attention(torch.cat([context, into_attention(self.attention_norm(x))], 1), rope, attend)
            x = x + from_attention(attended)
            return x + from_feed_forward(self.feed_forward(into_feed_forward(self.feed_forward_norm(x))))
        attended = self.attention(torch.cat([context, into_attention(x)], 1), rope, attend)
        x = x + from_attention(self.attention_norm(attended))
        return x + from_feed_forward(self.feed_forward_norm(self.feed_forward(into_feed_forward(x))))


class PathSelector(nn.Module):
    """Scores how well a candidate b follows a token: <P E(b), (Q E(previous)) * sigmoid(R h)> / sqrt(r)."""

    def __init__(self, width: int, rank: int, std: float) -> None:
        super().__init__()
        self.candidate = linear(rank, width, constant(0))  # P, transposed
        self.previous = linear(width, rank, normal(std))  # Q
        self.state = linear(width, rank, normal(std))  # R

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """[..., D], and embeddings [..., predecessors, D] and [..., K, D] -> [..., predecessors, K]"""
        wanted = self.previous(previous) * self.state(hidden).sigmoid().unsqueeze(-2)
        return widen(self.candidate(wanted) @ candidates.mT) * wanted.shape[-1] ** -0.5


class Drafter(nn.Module):
    """It holds no embedding and no head, and uses the target's. Built with empty weights."""

    def __init__(self, target: ModelConfig, draft: DraftConfig) -> None:
        super().__init__()
        draft.check()
        draft.check_target(target)
        self.target_config, self.config, self.tapped = target, draft, draft.tapped(target)
        self.context = linear(len(self.tapped) * target.width, target.width, normal(target.matrix_std))
        self.context_norm = rms_norm(target.width, target.norm_eps)
        self.mask = parameter(target.width, init=normal(target.matrix_std))
        self.blocks = nn.ModuleList(DraftBlock(target, draft, number) for number in range(draft.layers or 0))
        self.norm = rms_norm(target.width, target.norm_eps)
        self.selector = PathSelector(target.width, draft.selector_rank, target.matrix_std)

    def forward(self, outputs: Sequence[Tensor], anchors: Tensor, forecast: Tensor | None, view: StackView) -> Tensor:
        """The final states of the slots, [B, N, block, D].

        `outputs` are those of the tapped layers, each [B, T, D]. `anchors` are embeddings [B, N, D], and
        `forecast` is what the position before each of them saw. `view` has the positions of the T states and
        then of all slots, and attends from the slots alone.
        """
        context = self.context_norm(self.context(torch.cat(list(outputs), -1)))
        masks = self.mask.expand(*anchors.shape[:2], self.config.block - 1, -1)
        x = torch.cat([anchors[:, :, None], masks], 2).flatten(1, 2)
        rope = rope_tables(self.target_config, view.positions, True, wide_dtype(x))
        for layer, block in enumerate(self.blocks):
            x = block(x, rope, view.attend(layer), context, forecast if self.config.concept else None)
        return self.norm(x).unflatten(1, (-1, self.config.block))


def first_values(training: nn.Module, drafter: Drafter, seed: int, target: Weights) -> Weights:
    """A target's weights, and a new drafter's: its blocks are decoder layers, whose additions do nothing yet."""
    layers = evenly_spaced(len(drafter.blocks), drafter.target_config.decoder_layers)

    def source(name: str) -> str | None:
        if match := re.fullmatch(r"drafter\.blocks\.(\d+)\.((?:attention|feed_forward).*)", name):
            return f"decoder.stack.blocks.{layers[int(match[1])]}.{match[2]}"
        return "decoder.norm.weight" if name == f"{PREFIX}norm.weight" else None if name.startswith(PREFIX) else name

    return Inheriting(target, InitialWeights(training, seed), source)
