"""Small models for tests."""

from dataclasses import replace
from pathlib import Path

import torch

from ncp.kernels.routes import StackedHistory, StackedSources
from ncp.model import ModelConfig, concepts, decoder, new_model, stack

GOLDEN = Path(__file__).parents[1] / "golden"
SMALL = ModelConfig(
    vocab_size=53,
    width=24,
    heads=2,
    ffn_width=40,
    encoder_layers=3,
    concept_layers=2,
    decoder_layers=2,
    segments=3,
    codes=5,
    window=4,
    full_attention_every=2,
)
PLAIN = {"encoder_layers": 0, "concept_layers": 0, "decoder_layers": 3, "routes": "none"}
QWEN = {"pre_norm": True, "qkv_bias": True, "heads": 4, "kv_heads": 2, "head_dim": 4}
VARIANTS = {
    "default": {},
    "released": {"merge": "raw_logits", "qk_norm": "full"},
    "within": {"routes": "within"},
    "no_routes": {"routes": "none"},
    "chunks_of_3": {"chunk": 3},
    "one_encoder_layer": {"encoder_layers": 1},
    "mtp": {"mtp": True},
    "qwen_blocks": {**QWEN, "tie_embeddings": True},
    "grafted": {"grafted": True, "pre_norm": True, "qk_norm": "none", "kv_heads": 1},
    "plain": PLAIN,
    "plain_with_routes": {**PLAIN, "routes": "within"},
}


def lively_model(dtype=torch.float32, **changes):
    """Initial values leave routers and biases at zero, which would hide faults in them."""
    model = new_model(replace(SMALL, **changes), dtype=dtype)
    generator = torch.Generator().manual_seed(5)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def stack_the_routes(monkeypatch):
    """Puts the routes' definitions in place of the fused ones."""
    monkeypatch.setattr(stack, "History", StackedHistory)
    for module in concepts, decoder:
        monkeypatch.setattr(module, "Sources", StackedSources)


def random_tokens(batch, length, vocab_size=SMALL.vocab_size, seed=0):
    return torch.randint(vocab_size, (batch, length), generator=torch.Generator().manual_seed(seed))
