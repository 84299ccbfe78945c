"""From token states to concepts, and from those to a forecast of the next concept."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.codes import nearest_codes
from ..kernels.pool import pool_norm
from ..kernels.routes import Sources
from .config import ModelConfig
from .routes import Affine, Reads
from .stack import Past, Stack, States


class Signals(NamedTuple):
    """What the decoder receives, as [B, T // rate, D]."""

    forecast: Tensor
    raw: list[Tensor]
    rate: int


class Concepts(NamedTuple):
    pooled: Tensor  # [B, M, D]
    codes: Tensor  # [B, M, segments], the nearest to `pooled`
    distances: Tensor  # [B, M, segments], squared, to those codes
    scores: Tensor  # [B, M, segments, codes], for the concept after each
    signals: Signals


class ConceptModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.input_norm = Affine(config.width)
        self.stack = Stack(config, config.concept_layers)
        sources = config.encoder_layers - 1 if config.routes_across else 0
        self.encoder_reads = Reads(config.width, config.concept_layers, sources) if sources else None
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        self.heads = nn.Linear(config.width, config.segments * config.codes)
        self.codebooks = nn.Parameter(torch.empty(config.segments, config.codes, config.width // config.segments))

    def forward(self, encoded: States, past: Past | None = None) -> Concepts:
        config = self.config
        pool = partial(pool_norm, chunk=config.chunk, eps=config.norm_eps)
        pooled = self.input_norm(pool(encoded.final))
        read = None
        if self.encoder_reads is not None:
            sources = Sources([pool(raw) for raw in encoded.raw[:-1]], config.concept_layers, pooled.shape[1])
            read = self.encoder_reads(sources)
        states = self.stack(pooled, past, read)

        scores = self.heads(self.norm(states.final)).unflatten(-1, (config.segments, config.codes))
        shares = scores.softmax(-1) if config.merge == "softmax" else scores
        forecast = torch.einsum("bmsn,snd->bmsd", shares, self.codebooks).flatten(2).contiguous()
        codes, distances = nearest_codes(pooled, self.codebooks)
        return Concepts(pooled, codes, distances, scores, Signals(forecast, states.raw, config.chunk))
