"""The OLMo-3 block: a pure function of one state, and so the unit of sharding and compilation."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.attention import attention
from .config import ModelConfig
from .rope import Rope, rotate

#: (query, key, value, window) -> output. Decoding passes one that also sees cached keys.
Attend = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__()
        self.heads, self.window = config.heads, window
        self.query = nn.Linear(config.width, config.width, bias=False)
        self.key = nn.Linear(config.width, config.width, bias=False)
        self.value = nn.Linear(config.width, config.width, bias=False)
        self.output = nn.Linear(config.width, config.width, bias=False)
        self.norm_size = config.head_size if config.qk_norm == "per_head" else config.width
        self.query_norm = nn.RMSNorm(self.norm_size, config.norm_eps)
        self.key_norm = nn.RMSNorm(self.norm_size, config.norm_eps)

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
        self.gate = nn.Linear(config.width, config.ffn_width, bias=False)
        self.up = nn.Linear(config.width, config.ffn_width, bias=False)
        self.down = nn.Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__()
        self.attention = Attention(config, window)
        self.attention_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = nn.RMSNorm(config.width, config.norm_eps)

    def forward(self, x: Tensor, rope: Rope, attend: Attend = attention) -> Tensor:
        x = x + self.attention_norm(self.attention(x, rope, attend))
        return x + self.feed_forward_norm(self.feed_forward(x))
