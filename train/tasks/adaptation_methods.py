"""The methods of adaptation: what each trains, where that starts, and what a token costs."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...extras import needed
from ...model.config import ModelConfig
from ...model.cost import flops_per_token, parameter_count
from ...model.network import LanguageModel
from ...model.parameters import InitialWeights, Rows, constant, declarations, declare
from ...model.storage.adapted import LORA_A, LORA_B, LORA_BASE, TOKEN_UPDATES
from ...model.weights import Inheriting, Weights, build_empty, parameter_shapes
from ...settings import require
from ..adapt_config import AdaptConfig
from .adaptation_tokens import train_token_rows

#: The codebooks and the prediction heads, and whatever a quantiser or a forecast of the user's has.
VQ_NAMES = (
    "concepts.codebooks",
    "concepts.heads.weight",
    "concepts.heads.bias",
    "concepts.quantiser.",
    "concepts.forecast.",
)
#: The learning rates that were tuned on a base of this many parameters, in docs/results.md.
TUNED_PARAMETERS, TUNED_RATES = 1_336_549, {"vq": 3e-2, "lora": 3e-2, "full": 3e-3}
#: The rates of the 8.9B recipes, which are the usual ones for fine-tuning large models.
LOWEST_RATES = {"vq": 2e-4, "lora": 2e-4, "full": 1e-5}
#: LoRA's default rank for a model that has no codebooks whose size it could match.
PLAIN_RANK = 8


def default_rates(config: ModelConfig) -> dict[str, float]:
    """Return each method's learning rate: the tuned one, lowered in proportion as the base is larger."""
    share = min(TUNED_PARAMETERS / parameter_count(config), 1)
    return {method: max(float(f"{rate * share:.1e}"), LOWEST_RATES[method]) for method, rate in TUNED_RATES.items()}


def vq_parameters(config: ModelConfig) -> int:
    return sum(math.prod(shape) for name, shape in parameter_shapes(config).items() if name.startswith(VQ_NAMES))


def _lora_layers(config: ModelConfig, adapt: AdaptConfig) -> dict[str, tuple[int, ...]]:
    shapes = {name.removesuffix(".weight"): shape for name, shape in parameter_shapes(config).items()}
    return {
        name: shape for name, shape in shapes.items() if ".blocks." in name and name.split(".")[-1] in adapt.targets
    }


def lora_rank(config: ModelConfig, adapt: AdaptConfig) -> int:
    if adapt.rank is not None:
        return adapt.rank
    if not config.has_concepts:
        return PLAIN_RANK
    return max(round(vq_parameters(config) / sum(map(sum, _lora_layers(config, adapt).values()))), 1)


def build_adapted(config: ModelConfig, adapt: AdaptConfig) -> LanguageModel:
    """On the meta device, with all that the method does not train frozen."""
    model = build_empty(config)
    if adapt.method == "vq":
        require(config.has_concepts, "adapt.method=vq needs a model with concepts; use lora or full for a plain one")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith(VQ_NAMES))
    elif adapt.method == "lora":
        require(_lora_layers(config, adapt), "no block has a matrix with a name in adapt.targets")
        for token in adapt.tokens:
            require(0 <= token < config.vocab, f"adapt.tokens has {token}, but the model has {config.vocab:,} ids")
        rank, peft = lora_rank(config, adapt), needed("peft")
        lora = peft.LoraConfig(r=rank, lora_alpha=adapt.scale * rank, target_modules=list(_lora_layers(config, adapt)))
        with torch.device("meta"):
            peft.inject_adapter_in_model(lora, model)
            if adapt.tokens:
                train_token_rows(model, adapt.tokens)
        for name, parameter in model.named_parameters():
            if name.endswith((LORA_A, LORA_B)):  # B A starts at zero
                declare(parameter, _as_peft_starts_a if name.endswith(LORA_A) else constant(0))
        declarations(model)
    return model


def _as_peft_starts_a(rows: Rows) -> Tensor:
    return rows.normal() / math.sqrt(3 * rows.shape[1])


def first_values(adapted: nn.Module, seed: int, base: Weights) -> Weights:
    def source(name: str) -> str | None:
        return None if name.endswith((LORA_A, LORA_B, TOKEN_UPDATES)) else name.replace(LORA_BASE, ".")

    return Inheriting(base, InitialWeights(adapted, seed), source)


def adaptation_flops(config: ModelConfig, adapt: AdaptConfig, seq_len: int) -> float:
    """For one token. A matmul with a frozen matrix costs 2 forward and 2 backward, where a trained one costs 2 + 4."""
    whole, concept_share = flops_per_token(config, seq_len), seq_len // config.chunk / seq_len
    if adapt.method == "vq":  # gradients go back through the head and the decoder, and stop at the forecast
        last_full = config.windows("decoder")[-1] is None
        blocks = {name: part for name, part in config.parts.items() if name == "block"}
        alone = replace(config, encoder_layers=0, concept_layers=0, last_layer_full=last_full, parts=blocks)
        decoder = flops_per_token(alone, seq_len)
        backward = decoder.matrices / 3 + (decoder.attention + decoder.kernels) * 2 / 3
        return whole.total / 3 + backward + 2 * vq_parameters(config) * concept_share
    if adapt.method == "lora":
        layers = _lora_layers(config, adapt).items()
        sizes = (sum(shape) * (concept_share if name.startswith("concepts.") else 1) for name, shape in layers)
        head_gradient = 2 * config.vocab * config.width if adapt.tokens else 0
        return whole.total - whole.matrices / 3 + 6 * lora_rank(config, adapt) * sum(sizes) + head_gradient
    return whole.total
