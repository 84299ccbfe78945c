"""A stack of blocks, with the routes within it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..kernels.backend import wide_dtype
from ..kernels.routes import History, StackedHistory
from .block import Attend, Block
from .config import ModelConfig
from .rope import rope_tables
from .routes import Router


class States(NamedTuple):
    final: Tensor
    #: The blocks' outputs before their routes, where another stack reads them.
    raw: list[Tensor]


class Past(Protocol):
    """What a stack needs in order to continue sequences that it has seen the start of."""

    #: Of the new states, [B, T].
    positions: Tensor

    def attend(self, layer: int) -> Attend: ...


def is_few(past: Past | None) -> bool:
    """Decoding a few tokens is bound by the number of operations, and the routes' definitions take fewer."""
    return past is not None and past.positions.numel() <= 64


class Taps:
    """Collects what a drafter reads of one pass of the decoder."""

    def __init__(self, layers: Sequence[int]) -> None:
        self.layers = layers
        #: Of those layers, after their routes.
        self.outputs: list[Tensor] = []
        #: The forecast that each position sees, [B, T, D]; None in a plain model.
        self.forecast: Tensor | None = None


class Stack(nn.Module):
    def __init__(self, config: ModelConfig, depth: int, is_decoder: bool = False) -> None:
        super().__init__()
        self.config = config
        self.windows = config.windows(depth)
        self.keeps_raw = config.routes_across and not is_decoder
        self.blocks = nn.ModuleList(Block(config, window) for window in self.windows)
        routed = range(0 if config.routes == "none" else depth)
        self.routers = nn.ModuleList(Router(config.width, i + 2, softmax=is_decoder, biased=True) for i in routed)

    def forward(
        self,
        x: Tensor,
        past: Past | None = None,
        after_layer: Callable[[int, Tensor], Tensor] | None = None,
        taps: Taps | None = None,
    ) -> States:
        positions = torch.arange(x.shape[1], device=x.device)[None] if past is None else past.positions
        windowed_rope = full_rope = rope_tables(self.config, positions, False, wide_dtype(x))
        if self.config.yarn is not None:
            full_rope = rope_tables(self.config, positions, True, wide_dtype(x))
        history, raw = (StackedHistory if is_few(past) else History)(len(self.routers)), []
        if self.routers:
            x = history.start(x)
        for layer, block in enumerate(self.blocks):
            rope = full_rope if self.windows[layer] is None else windowed_rope
            output = x = block(x, rope) if past is None else block(x, rope, past.attend(layer))
            if self.routers:
                x, output = history.mix(self.routers[layer](output))
            if self.keeps_raw:
                raw.append(output)
            if after_layer is not None:
                x = after_layer(layer, x)
            if taps is not None and layer in taps.layers:
                taps.outputs.append(x)
        return States(x, raw)
