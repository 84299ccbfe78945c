"""The block of OLMo, Llama and Qwen: a pure function of one state, and so the unit of sharding and compilation."""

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
        self.head_size, self.window, init = config.head_size, window, normal(config.matrix_std)
        self.query = linear(config.width, config.query_width, init, config.qkv_bias, muon=True)
        self.key = linear(config.width, config.key_width, init, config.qkv_bias, muon=True)
        self.value = linear(config.width, config.key_width, init, config.qkv_bias, muon=True)
        self.output = linear(config.query_width, config.width, normal(config.output_std), muon=True)
        self.query_norm, self.key_norm = (
            None
            if config.qk_norm == "none"
            else rms_norm(config.head_size if config.qk_norm == "per_head" else width, config.norm_eps)
            for width in (config.query_width, config.key_width)
        )

    def _heads(self, x: Tensor, norm: nn.RMSNorm | None = None) -> Tensor:
        if norm is not None:
            x = norm(x.unflatten(2, (-1, *norm.normalized_shape))).flatten(2)
        return x.unflatten(2, (-1, self.head_size))

    def project(self, x: Tensor, rope: Rope) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [B, T, its heads, head size]."""
        query, key = self._heads(self.query(x), self.query_norm), self._heads(self.key(x), self.key_norm)
        return rotate(query, rope), rotate(key, rope), self._heads(self.value(x))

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
    """Attention and a SwiGLU feed-forward, each with a norm: on its output in OLMo, and on its input in Llama."""

    def __init__(self, config: ModelConfig, options: Any, layer: Layer) -> None:
        super().__init__(config, options)
        self.attention = Attention(config, layer.window)
        self.attention_norm = rms_norm(config.width, config.norm_eps)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = rms_norm(config.width, config.norm_eps)

    def forward(self, x: Tensor, rope: Rope, attend: Attend = attention) -> Tensor:
        if self.config.pre_norm:
            x = x + self.attention(self.attention_norm(x), rope, attend)
            return x + self.feed_forward(self.feed_forward_norm(x))
        x = x + self.attention_norm(self.attention(x, rope, attend))
        return x + self.feed_forward_norm(self.feed_forward(x))
