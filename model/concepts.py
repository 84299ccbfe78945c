"""From token states to concepts, and from those to a forecast of the next concept."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.pool import pool_norm, whole_chunks
from ..kernels.routes import Sources
from .config import ModelConfig
from .parameters import linear, normal, parameter, rms_norm
from .parts import Forecast, Pooling, Quantiser, build_part, shaped
from .routes import Affine, Reads
from .sequence import StackView
from .stack import Stack, States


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

    def map(self, function: Callable[[Tensor], Tensor]) -> "Concepts":
        forecast, raw, rate = self.signals
        pooled, codes, distances, scores = map(function, self[:4])
        return Concepts(pooled, codes, distances, scores, Signals(function(forecast), list(map(function, raw)), rate))


class ConceptModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # The built-in mean is fused with its norm, and needs no module.
        self.pooling = build_part(config, "pooling", Pooling) if "pooling" in config.parts else None
        self.input_norm = Affine(config.width)
        self.quantiser = build_part(config, "quantiser", Quantiser)
        self.stack = Stack(config, "concepts")
        sources = config.encoder_layers - 1 if config.routes_across else 0
        self.encoder_reads = Reads(config, config.concept_layers, sources) if sources else None
        self.norm = rms_norm(config.width, config.norm_eps)
        self.heads = linear(config.width, config.segments * config.codes, normal(config.matrix_std), bias=True)
        segment = config.width // config.segments
        self.codebooks = parameter(config.segments, config.codes, segment, init=normal(config.matrix_std))
        self.forecast = build_part(config, "forecast", Forecast)

    def _pooled(self, states: Tensor) -> Tensor:
        chunk, eps = self.config.chunk, self.config.norm_eps
        if self.pooling is None:
            return pool_norm(states, chunk, eps)
        chunks = whole_chunks(states, chunk)
        pooled = shaped(self.pooling(chunks), chunks[:, :, 0].shape, self.pooling)
        return F.layer_norm(pooled, pooled.shape[-1:], eps=eps).to(states.dtype)

    def forward(self, encoded: States, view: StackView) -> Concepts:
        config = self.config
        pooled = self.input_norm(self._pooled(encoded.final))
        concepts, codes, distances = self.quantiser(pooled, self.codebooks)
        concepts = shaped(concepts, pooled.shape, self.quantiser).to(pooled.dtype)
        shaped(distances, (*pooled.shape[:2], config.segments), self.quantiser)
        read = None
        if self.encoder_reads is not None:
            raw = [pool_norm(each, config.chunk, config.norm_eps) for each in encoded.raw[:-1]]
            read = self.encoder_reads(Sources(raw, config.concept_layers, pooled.shape[1]))
        states = self.stack(concepts, view, read)

        final = self.norm(states.final)
        scores = self.heads(final).unflatten(-1, (config.segments, config.codes))
        forecast = shaped(self.forecast(final, scores, self.codebooks), pooled.shape, self.forecast)
        signals = Signals(forecast.to(pooled.dtype).contiguous(), states.raw, config.chunk)
        return Concepts(concepts, codes, distances, scores, signals)
