"""Multi-token prediction, as in DeepSeek-V3: an auxiliary loss that any model can take."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from .config import ModelConfig
from .parameters import linear, normal, rms_norm
from .sequence import WholeRows
from .stack import Stack


class MultiToken(nn.Module):
    """From a position's final state and the next token, a state that predicts the token after that."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.state_norm = rms_norm(config.width, config.norm_eps)
        self.token_norm = rms_norm(config.width, config.norm_eps)
        self.join = linear(2 * config.width, config.width, normal(config.matrix_std))
        self.stack = Stack(replace(config, routes="none"), "mtp")
        self.norm = rms_norm(config.width, config.norm_eps)

    def forward(self, hidden: Tensor, embedded: Tensor, rows: WholeRows) -> Tensor:
        following = rows.following(embedded)  # the last position wraps round, and has no target
        joined = self.join(torch.cat([self.state_norm(hidden), self.token_norm(following)], -1))
        return self.norm(self.stack(joined, rows).final)
