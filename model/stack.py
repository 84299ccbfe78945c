"""A stack of blocks, with the routes within it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.backend import wide_dtype
from ..kernels.routes import History, StackedHistory
from .block import Block, Layer
from .config import ModelConfig
from .parts import build_part
from .rope import rope_tables
from .routes import Rescaling, Router
from .sequence import StackView


class States(NamedTuple):
    final: Tensor
    #: The blocks' outputs before their routes, where another stack reads them.
    raw: list[Tensor]


class Taps:
    """Collects what a drafter reads of one pass of the decoder."""

    def __init__(self, layers: Sequence[int]) -> None:
        self.layers = layers
        #: Of those layers, after their routes.
        self.outputs: list[Tensor] = []
        #: The forecast that each position sees, [B, T, D]; None in a plain model.
        self.forecast: Tensor | None = None

    def join(self, pieces: Sequence["Taps"]) -> None:
        """Takes what was collected of consecutive pieces of the rows."""
        self.outputs += [torch.cat(each, 1) for each in zip(*(piece.outputs for piece in pieces), strict=True)]
        if forecasts := [piece.forecast for piece in pieces if piece.forecast is not None]:
            self.forecast = torch.cat(forecasts, 1)


class Stack(nn.Module):
    def __init__(self, config: ModelConfig, name: str) -> None:
        super().__init__()
        self.config, is_decoder = config, name == "decoder"
        self.of_concepts = name == "concepts"
        self.windows = config.windows(name)
        self.keeps_raw = config.routes_across and not is_decoder
        self.blocks = nn.ModuleList(
            build_part(config, "block", Block, Layer(name, number, window))
            for number, window in enumerate(self.windows)
        )
        routed = range(0 if config.routes == "none" else len(self.windows))
        # Without a softmax or decay, a grafted route starts as exactly the newest output, and need not leave it.
        softmax, decay = is_decoder and not config.grafted, not config.grafted
        self.routers = nn.ModuleList(Router(config.width, i + 2, softmax, biased=True, decay=decay) for i in routed)
        self.rescaling = Rescaling(config.norm_eps) if config.grafted and routed else None

    def forward(
        self,
        x: Tensor,
        view: StackView,
        after_layer: Callable[[int, Tensor], Tensor] | None = None,
        taps: Taps | None = None,
    ) -> States:
        windowed_rope = full_rope = rope_tables(self.config, view.positions, False, wide_dtype(x))
        if self.config.yarn is not None:
            full_rope = rope_tables(self.config, view.positions, True, wide_dtype(x), self.of_concepts)
        history, raw = (StackedHistory if view.is_few else History)(len(self.routers)), []
        if self.rescaling is not None:
            history.start(self.rescaling(x)[0])
        elif self.routers:
            x = history.start(x)
        for layer, block in enumerate(self.blocks):
            rope = full_rope if self.windows[layer] is None else windowed_rope
            output = x = block(x, rope, view.attend(layer))
            if self.rescaling is not None:
                output, scaled_back = self.rescaling(x)
            if self.routers:
                x, output = history.mix(self.routers[layer](output))
            if self.keeps_raw:
                raw.append(output)
            if after_layer is not None:
                x = after_layer(layer, x)
            if self.rescaling is not None:
                x = scaled_back(x)
            if taps is not None and layer in taps.layers:
                taps.outputs.append(x)
        return States(x, raw)
