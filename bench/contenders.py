"""The models that are timed against each other, each as a module and a function that gives its loss."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ncp.kernels.routes import StackedHistory, StackedSources
from ncp.model import Labels, ModelConfig, concepts, decoder, stack
from ncp.model.parameters import InitialWeights
from ncp.model.weights import build_empty
from ncp.train.distributed.sharding import compile_and_recompute

Z_WEIGHT = 1e-5


class Contender(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]

    def step(self) -> None:
        self.loss().backward()
        self.model.zero_grad()


def plain_of(config: ModelConfig) -> ModelConfig:
    """The plain model with as many token layers."""
    layers = config.encoder_layers + config.decoder_layers
    return replace(config, encoder_layers=0, concept_layers=0, decoder_layers=layers, routes="none")


@torch.no_grad()
def _materialise(model: nn.Module, tokens: Tensor, dtype: torch.dtype, weights: InitialWeights | None = None) -> None:
    """Large matrices are drawn on the device: their values do not matter here, and billions take minutes."""
    model.to(dtype).to_empty(device=tokens.device)
    for name, parameter in model.named_parameters():
        if weights is not None and parameter.numel() < 2**20:
            parameter.copy_(weights.rows(name, parameter.shape, 0, len(parameter)))
        else:
            parameter.normal_(float(parameter.ndim == 1), 0.02)


def ours(config: ModelConfig, tokens: Tensor, dtype: torch.dtype, compiled: bool) -> Contender:
    model, labels = build_empty(config), Labels.of(tokens)
    _materialise(model, tokens, dtype, InitialWeights(model, 0))
    compile_and_recompute(model, compiled=compiled)

    def loss() -> Tensor:
        losses = model(tokens, labels, Z_WEIGHT)
        return sum(losses.sums.values(), losses.head) / tokens.numel()

    return Contender(model, loss)


def _compiled(kind: type, *methods: str) -> type:
    return type(kind.__name__, (kind,), {name: torch.compile(getattr(kind, name), dynamic=False) for name in methods})


def stacked(config: ModelConfig, tokens: Tensor, dtype: torch.dtype, compiled: bool) -> Contender:
    """Our model with the routes' plain definitions. Compiled, each route is a graph, as each block is."""
    model, loss = ours(config, tokens, dtype, compiled)
    history = _compiled(StackedHistory, "mix") if compiled else StackedHistory
    sources = _compiled(StackedSources, "__init__", "read") if compiled else StackedSources

    def stacked_loss() -> Tensor:
        with ExitStack() as patches:
            patches.enter_context(patch.object(stack, "History", history))
            for module in concepts, decoder:
                patches.enter_context(patch.object(module, "Sources", sources))
            return loss()

    return Contender(model, stacked_loss)


def transformers_olmo3(config: ModelConfig, tokens: Tensor, dtype: torch.dtype, compiled: bool) -> Contender:
    from transformers import Olmo3Config, Olmo3ForCausalLM

    windows = config.windows("decoder")
    settings: dict[str, Any] = {
        "vocab_size": config.vocab,
        "hidden_size": config.width,
        "intermediate_size": config.ffn_width,
        "num_hidden_layers": config.decoder_layers,
        "num_attention_heads": config.heads,
        "max_position_embeddings": tokens.shape[1],
        "sliding_window": (config.window or tokens.shape[1]) + 1,
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
        "use_cache": False,
        "eos_token_id": None,
    }
    with tokens.device:
        model = Olmo3ForCausalLM._from_config(Olmo3Config(**settings), dtype=dtype).train()
    for layer in model.model.layers if compiled else ():
        layer.compile(dynamic=False)
    return Contender(model, lambda: model(tokens, labels=tokens).loss)


def olmo_core_model(config: ModelConfig, tokens: Tensor) -> Any:
    """On the meta device."""
    from olmo_core.nn.attention import AttentionBackendName, SlidingWindowAttentionConfig
    from olmo_core.nn.attention.flash_attn_api import has_flash_attn_2
    from olmo_core.nn.feed_forward import FeedForwardConfig
    from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig

    keys = config.window + 1 if config.window and config.window + 1 < tokens.shape[1] else None
    windows = SlidingWindowAttentionConfig([keys, keys, keys, -1], False, True) if keys else None
    flash = tokens.is_cuda and has_flash_attn_2()
    return TransformerConfig.llama_like(
        d_model=config.width,
        vocab_size=-(-config.vocab // 128) * 128,  # as its recipes pad it
        n_layers=config.decoder_layers,
        n_heads=config.heads,
        qk_norm=True,
        layer_norm_eps=config.norm_eps,
        block_name=TransformerBlockType.reordered_norm,
        feed_forward=FeedForwardConfig(hidden_size=config.ffn_width, bias=False),
        sliding_window=windows,
        attn_backend=AttentionBackendName.flash_2 if flash else AttentionBackendName.torch,
    ).build(init_device="meta")


def olmo_core(config: ModelConfig, tokens: Tensor, dtype: torch.dtype, compiled: bool) -> Contender:
    model = olmo_core_model(config, tokens)
    _materialise(model, tokens, dtype)
    if compiled:
        model.apply_compile()
    targets = Labels.of(tokens).targets
    return Contender(model, lambda: model(tokens, labels=targets, z_loss_multiplier=Z_WEIGHT, return_logits=False).loss)
