"""Lets each chunk's tokens compete for their share of the concept, where NCP takes their mean."""

from dataclasses import dataclass

from torch import Tensor

from ncp.model import ModelConfig
from ncp.model.parameters import constant, linear, parameter
from ncp.model.parts import Pooling


class AttentionPooling(Pooling):
    @dataclass
    class Options:
        #: Each head weighs the tokens for its own slice of the width.
        heads: int = 4

    def __init__(self, config: ModelConfig, options: Options) -> None:
        super().__init__(config, options)
        if options.heads < 1 or config.width % options.heads:
            raise ValueError(f"heads ({options.heads}) must divide model.width ({config.width})")
        # With both at zero the shares are equal, so a run starts as NCP does.
        self.scorer = linear(config.width, options.heads, constant(0))
        self.position_bias = parameter(config.chunk, options.heads, init=constant(0), decay=False)

    def forward(self, chunks: Tensor) -> Tensor:
        """[B, M, chunk, D] -> [B, M, D]"""
        shares = (self.scorer(chunks) + self.position_bias).softmax(2)
        slices = chunks.unflatten(-1, (self.options.heads, -1))
        return (slices * shares[..., None]).sum(2).flatten(2)
