"""The methods of adaptation: what each trains, where that starts, and what a token costs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...extras import needed
from ...model.config import ModelConfig
from ...model.cost import flops_per_token
from ...model.initial import cut_normal_rows
from ...model.network import LanguageModel
from ...model.storage.adapted import LORA_A, LORA_B, LORA_BASE
from ...model.weights import Weights, build_empty, parameter_shapes
from ...settings import require
from ..adapt_config import AdaptConfig

#: The codebooks and the prediction heads.
VQ_NAMES = ("concepts.codebooks", "concepts.heads.weight", "concepts.heads.bias")


def vq_parameters(config: ModelConfig) -> int:
    shapes = parameter_shapes(config)
    return sum(math.prod(shapes[name]) for name in VQ_NAMES)


def _lora_layers(config: ModelConfig, adapt: AdaptConfig) -> dict[str, tuple[int, ...]]:
    shapes = {name.removesuffix(".weight"): shape for name, shape in parameter_shapes(config).items()}
    return {
        name: shape for name, shape in shapes.items() if ".blocks." in name and name.split(".")[-1] in adapt.targets
    }


def lora_rank(config: ModelConfig, adapt: AdaptConfig) -> int:
    if adapt.rank is not None:
        return adapt.rank
    require(config.has_concepts, "set adapt.rank: this model has no codebooks whose size LoRA could match")
    return max(round(vq_parameters(config) / sum(map(sum, _lora_layers(config, adapt).values()))), 1)


def build_adapted(config: ModelConfig, adapt: AdaptConfig) -> LanguageModel:
    """On the meta device, with all that the method does not train frozen."""
    model = build_empty(config)
    if adapt.method == "vq":
        require(config.has_concepts, "adapt.method=vq needs a model with concepts; use lora or full for a plain one")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in VQ_NAMES)
    elif adapt.method == "lora":
        rank, peft = lora_rank(config, adapt), needed("peft")
        lora = peft.LoraConfig(r=rank, lora_alpha=adapt.scale * rank, target_modules=list(_lora_layers(config, adapt)))
        with torch.device("meta"):
            peft.inject_adapter_in_model(lora, model)
    return model


class AdaptedStart:
    """The base's weights, and LoRA matrices whose product is zero. They follow from the seed and their names."""

    def __init__(self, seed: int, base: Weights) -> None:
        self.seed, self.base = seed, base

    def rows(self, name: str, shape: Sequence[int], start: int, stop: int) -> Tensor:
        if name.endswith(LORA_A):  # with the variance that peft gives it
            return cut_normal_rows(self.seed, name, shape, start, stop) / math.sqrt(3 * shape[1])
        if name.endswith(LORA_B):
            return torch.zeros(stop - start, shape[1])
        return self.base.rows(name.replace(LORA_BASE, ".weight"), shape, start, stop)


def adaptation_flops(config: ModelConfig, adapt: AdaptConfig, seq_len: int) -> float:
    """For one token. A product with a frozen matrix costs 2 forward and 2 backward, where a trained one costs 2 + 4."""
    whole, concept_share = flops_per_token(config, seq_len), seq_len // config.chunk / seq_len
    if adapt.method == "vq":  # gradients go back through the head and the decoder, and stop at the forecast
        last_full = config.windows(config.decoder_layers)[-1] is None
        alone = replace(config, encoder_layers=0, concept_layers=0, last_layer_full=last_full)
        decoder = flops_per_token(alone, seq_len)
        backward = decoder.matrices / 3 + (decoder.attention + decoder.kernels) * 2 / 3
        return whole.total / 3 + backward + 2 * vq_parameters(config) * concept_share
    if adapt.method == "lora":
        layers = _lora_layers(config, adapt).items()
        sizes = (sum(shape) * (concept_share if name.startswith("concepts.") else 1) for name, shape in layers)
        return whole.total - whole.matrices / 3 + 6 * lora_rank(config, adapt) * sum(sizes)
    return whole.total
