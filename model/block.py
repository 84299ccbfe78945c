"""The OLMo-3 block: a pure function of one state, and so the unit of sharding and compilation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.attention import attention
from .config import ModelConfig
from .parameters import linear, normal, rms_norm
from .parts import Part
from .rope import Rope, rotate

#: (query, key, value, window) -> output. Decoding passes one that also sees cached keys.
Attend = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]


class Layer(NamedTuple):
    """Where a block stands."""

    #: `encoder`, `concepts`, `decoder`, or `mtp`.
    stack: str
    #: Counted from 0 in its stack.
    number: int
    #: Earlier positions that it sees; None for all.
    window: int | None


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__()
        self.heads, self.window = config.heads, window
        self.query = linear(config.width, config.width, normal(config.matrix_std), muon=True)
        self.key = linear(config.width, config.width, normal(config.matrix_std), muon=True)
        self.value = linear(config.width, config.width, normal(config.matrix_std), muon=True)
        self.output = linear(config.width, config.width, normal(config.output_std), muon=True)
        self.norm_size = config.head_size if config.qk_norm == "per_head" else config.width
        self.query_norm = rms_norm(self.norm_size, config.norm_eps)
        self.key_norm = rms_norm(self.norm_size, config.norm_eps)

    def project(self, x: Tensor, rope: Rope) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [B, T, heads, head size]."""
        groups, heads = (-1, self.norm_size), (self.heads, -1)
        query = self.query_norm(self.query(x).unflatten(2, groups)).flatten(2).unflatten(2, heads)
        key = self.key_norm(self.key(x).unflatten(2, groups)).flatten(2).unflatten(2, heads)
        return rotate(query, rope), rotate(key, rope), self.value(x).unflatten(2, heads)

    def forward(self, x: Tensor, rope: Rope, attend: Attend = attention) -> Tensor:
        return self.output(attend(*self.project(x, rope), self.window).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = linear(config.width, config.ffn_width, normal(config.matrix_std), muon=True)
        self.up = linear(config.width, config.ffn_width, normal(config.matrix_std), muon=True)
        self.down = linear(config.ffn_width, config.width, normal(config.output_std), muon=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(Part):
    """Attention and a SwiGLU feed-forward, each normalised before it is added to the stream."""

    def __init__(self, config: ModelConfig, options: Any, layer: Layer) -> None:
        super().__init__(config, options)
        self.attention = Attention(config, layer.window)
        self.attention_norm = rms_norm(config.width, config.norm_eps)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = rms_norm(config.width, config.norm_eps)

    def forward(self, x: Tensor, rope: Rope, attend: Attend = attention) -> Tensor:
        x = x + self.attention_norm(self.attention(x, rope, attend))
        return x + self.feed_forward_norm(self.feed_forward(x))
