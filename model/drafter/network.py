"""The drafter: a few blocks that read a target's states and propose a block of tokens in one pass.

An *anchor* is the newest token, which the target has not yet processed. Its block has one *slot* for each
proposal: slot j sits at the anchor's position + j, and predicts the token after that position.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...kernels.backend import wide_dtype, widen
from ..block import Attend, Block
from ..config import ModelConfig
from ..initial import InitialWeights
from ..rope import Rope, rope_tables
from ..stack import Past
from ..weights import Weights
from .config import DraftConfig, evenly_spaced

#: The names of a drafter's parameters start with this in a checkpoint.
PREFIX = "drafter."
#: The most by which a slot can change its local mixer's weights.
MIXER_REACH = 0.1


class LocalMixer(nn.Module):
    """y_j = k0 * x_j + k1 * x_(j-1) within each block; slot 0 stands in for its own predecessor."""

    def __init__(self, width: int, draft: DraftConfig) -> None:
        super().__init__()
        self.block, self.group = draft.block, draft.mixer_group
        self.own = nn.Parameter(torch.empty(width))
        self.previous = nn.Parameter(torch.empty(width))
        self.narrow = nn.Linear(width, draft.mixer_rank, bias=False)
        self.adapt = nn.Linear(draft.mixer_rank, 2 * width // draft.mixer_group, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        slots = x.reshape(-1, self.block, x.shape[-1] // self.group, self.group)
        before = torch.cat([slots[:, :1], slots[:, :-1]], 1)
        by_own, by_previous = self.adapt(self.narrow(x)).tanh().view(*slots.shape[:2], 2, -1, 1).unbind(2)
        own = self.own.view(-1, self.group).add(by_own, alpha=MIXER_REACH)
        previous = self.previous.view(-1, self.group).add(by_previous, alpha=MIXER_REACH)
        return torch.addcmul(own * slots, previous, before).view(x.shape)


class DraftBlock(Block):
    def __init__(self, target: ModelConfig, draft: DraftConfig) -> None:
        super().__init__(target, None)
        self.mixers = nn.ModuleList(LocalMixer(target.width, draft) for _ in range(4))
        if draft.concept:
            self.concept_norm = nn.RMSNorm(target.width, target.norm_eps)
            self.concept_gate = nn.Parameter(torch.empty(target.width))

    def forward(  # type: ignore[override]
        self, x: Tensor, rope: Rope, attend: Attend, context: Tensor, forecast: Tensor | None
    ) -> Tensor:
        if forecast is not None:
            concept = self.concept_gate.tanh() * self.concept_norm(forecast)
            x = (x.unflatten(1, (forecast.shape[1], -1)) + concept[:, :, None]).flatten(1, 2)
        into_attention, from_attention, into_feed_forward, from_feed_forward = self.mixers
        attended = self.attention(torch.cat([context, into_attention(x)], 1), rope, attend)
        x = x + from_attention(self.attention_norm(attended))
        return x + from_feed_forward(self.feed_forward_norm(self.feed_forward(into_feed_forward(x))))


class PathSelector(nn.Module):
    """Scores how well a candidate b follows a token: <P E(b), (Q E(previous)) * sigmoid(R h)> / sqrt(r)."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.candidate = nn.Linear(rank, width, bias=False)  # P, transposed
        self.previous = nn.Linear(width, rank, bias=False)  # Q
        self.state = nn.Linear(width, rank, bias=False)  # R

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
        self.context = nn.Linear(len(self.tapped) * target.width, target.width, bias=False)
        self.context_norm = nn.RMSNorm(target.width, target.norm_eps)
        self.mask = nn.Parameter(torch.empty(target.width))
        self.blocks = nn.ModuleList(DraftBlock(target, draft) for _ in range(draft.layers or 0))
        self.norm = nn.RMSNorm(target.width, target.norm_eps)
        self.selector = PathSelector(target.width, draft.selector_rank)

    def forward(self, outputs: Sequence[Tensor], anchors: Tensor, forecast: Tensor | None, view: Past) -> Tensor:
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


class DrafterStart:
    """A target's weights, and a new drafter's: its blocks are decoder layers, whose additions do nothing yet."""

    def __init__(self, target: ModelConfig, draft: DraftConfig, seed: int, weights: Weights) -> None:
        self.weights, self.random = weights, InitialWeights(target, seed)
        self.sources = evenly_spaced(draft.layers or 1, target.decoder_layers)

    def rows(self, name: str, shape: Sequence[int], start: int, stop: int) -> Tensor:
        if not name.startswith(PREFIX):
            return self.weights.rows(name, shape, start, stop)
        own = name.removeprefix(PREFIX)
        if match := re.fullmatch(r"blocks\.(\d+)\.((?:attention|feed_forward).*)", own):
            source = f"decoder.stack.blocks.{self.sources[int(match[1])]}.{match[2]}"
            return self.weights.rows(source, shape, start, stop)
        if own == "norm.weight":
            return self.weights.rows("decoder.norm.weight", shape, start, stop)
        if own.endswith((".own", ".previous", ".adapt.weight", ".concept_gate", ".candidate.weight")):
            return torch.full((stop - start, *shape[1:]), float(own.endswith(".own")))
        return self.random.rows(name, shape, start, stop)
