"""Parts as a user might write them, sound ones and faulty ones. Recipes name this file; nothing imports it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from ncp.model.block import Block
from ncp.model.parameters import constant, linear, normal, parameter, rms_norm
from ncp.model.parts import AddedLoss, Forecast, Pooling, Quantiser


class PreNormBlock(Block):
    @dataclass
    class Options:
        scale: float = 1.0
        dropout: float = 0.0

    def __init__(self, config, options, layer):
        super().__init__(config, options, layer)
        self.norm1 = rms_norm(config.width, config.norm_eps)
        self.bypass = linear(config.width, config.width, normal(0.01), muon=True)
        self.gain = parameter(1, init=constant(layer.number + 1), decay=False)

    def forward(self, x, rope, attend):
        x = x + self.options.scale * self.attention(self.attention_norm(x), rope, attend)
        x = x + F.dropout(self.bypass(self.norm1(x)), self.options.dropout, self.training) * self.gain
        return x + self.feed_forward(self.feed_forward_norm(x))


class StraightThrough(Quantiser):
    def forward(self, concepts, codebooks):
        found = super().forward(concepts, codebooks)
        nearest = codebooks[torch.arange(len(codebooks), device=codebooks.device), found.codes].flatten(2)
        return found._replace(concepts=concepts + (nearest - concepts).detach())


class Regression(Forecast):
    def __init__(self, config, options):
        super().__init__(config, options)
        self.output = linear(config.width, config.width, normal(0.1))

    def forward(self, states, scores, codebooks):
        return super().forward(states, scores, codebooks) + self.output(states)


class Energy(AddedLoss):
    def __init__(self, config, options):
        super().__init__(config, options)
        self.probe = linear(config.width, 3, normal(0.1))

    def forward(self, activations):
        return self.probe(activations.hidden).square().sum(-1)


class SameBlock(Block):
    pass


class SamePooling(Pooling):
    pass


class SameQuantiser(Quantiser):
    pass


class SameForecast(Forecast):
    pass


class Undeclared(Pooling):
    def __init__(self, config, options):
        super().__init__(config, options)
        self.norm1 = nn.LayerNorm(config.width)


class Buffered(Pooling):
    def __init__(self, config, options):
        super().__init__(config, options)
        self.register_buffer("shares", torch.ones(config.chunk))


class Misshapen(Pooling):
    def forward(self, chunks):
        return chunks.mean(2)[..., :1]


class Peeking(Pooling):
    def forward(self, chunks):
        return chunks.mean(2).roll(-1, 1)


class Lagging(Pooling):
    def forward(self, chunks):
        return chunks.mean(2).cumsum(1)


class Convolving(Block):
    def forward(self, x, rope, attend):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)), rope, attend)


class Branching(Pooling):
    def forward(self, chunks):
        return chunks.mean(2) if chunks.isfinite().all() else chunks[:, :, 0]


class Frozen(Pooling):
    def __init__(self, config, options):
        super().__init__(config, options)
        self.shares = parameter(config.chunk, init=constant(0.25)).requires_grad_(False)


class Bare(Pooling):
    def __init__(self, config, options):
        super().__init__(config, options)
        self.shares = torch.ones(config.chunk)


class PeekingLater(Block):
    def __init__(self, config, options, layer):
        super().__init__(config, options, layer)
        self.gate = parameter(config.width, init=constant(0))

    def forward(self, x, rope, attend):
        return super().forward(x + self.gate * x.roll(-1, 1), rope, attend)


class Unstorable(Pooling):
    @dataclass
    class Options:
        limit: float = float("inf")
