"""The decoder: the token stack that the concepts steer. Without them it is a whole OLMo-3."""

from typing import Any

from torch import Tensor, nn

from ..kernels.backend import widen
from ..kernels.routes import Sources, StackedSources, spread
from .concepts import Signals
from .config import ModelConfig
from .parameters import constant, layer_norm, parameter, rms_norm
from .routes import Affine, Reads, Rescaling, stacked
from .sequence import StackView
from .stack import Stack, States, Taps


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        width, depth = config.width, config.decoder_layers
        if config.has_concepts:
            self.token_norm = Rescaling(config.norm_eps) if config.grafted else layer_norm(width, config.norm_eps)
            self.fusion_norm = Affine(width)
            self.fusion_scale = parameter(1, init=constant(0 if config.grafted else 0.1))
        self.stack = Stack(config, "decoder")
        if config.routes_across:
            self.gates = parameter(depth, 2, init=constant(0))
            self.forecast_norms = nn.ModuleList(Affine(width) for _ in range(depth))
            gain = constant(0 if config.grafted else 0.05)
            self.forecast_diags = nn.ParameterList(parameter(width, init=gain) for _ in range(depth))
            self.encoder_reads = Reads(config, depth, config.encoder_layers)
            self.concept_reads = Reads(config, depth, config.concept_layers)
        self.norm = rms_norm(width, config.norm_eps)

    def forward(self, encoded: States, signals: Signals | None, view: StackView, taps: Taps | None = None) -> Tensor:
        x = encoded.final
        if signals is None:
            return self.norm(self.stack(x, view, taps=taps).final)

        eps, length = self.config.norm_eps, x.shape[1]
        if taps is not None:
            taps.forecast = spread(signals.forecast, signals.rate, length)
        readers = self.config.decoder_layers if self.config.routes_across else 0
        sources: Any = StackedSources if view.is_few else Sources
        forecast = sources([signals.forecast], readers + 1, length, signals.rate, eps)
        fusion = self.fusion_norm.scaled(self.fusion_scale)
        if self.config.grafted:
            unit, scaled_back = self.token_norm(x)
            x = scaled_back(forecast.read(readers, unit, *fusion))
        else:
            x = forecast.read(readers, self.token_norm(x), *fusion)
        if not readers:
            return self.norm(self.stack(x, view, taps=taps).final)

        forecast_gates, concept_gates = widen(self.gates).softmax(-1).unbind(1)
        factors = forecast_gates[:, None] * stacked(self.forecast_diags)
        scales = (factors * stacked(norm.weight for norm in self.forecast_norms)).unbind()  # type: ignore[misc]
        shifts = (factors * stacked(norm.bias for norm in self.forecast_norms)).unbind()  # type: ignore[misc]
        read_encoder = self.encoder_reads(sources(encoded.raw, readers, length, 1, eps))
        read_concepts = self.concept_reads(sources(signals.raw, readers, length, signals.rate, eps), concept_gates)

        def read(layer: int, x: Tensor) -> Tensor:
            x = forecast.read(layer, x, scales[layer], shifts[layer])
            return read_concepts(layer, read_encoder(layer, x))

        return self.norm(self.stack(x, view, read, taps).final)
