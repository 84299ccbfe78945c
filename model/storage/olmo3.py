"""The folder format of transformers' Olmo3: a plain model with whole-width Q/K norm and no routes."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ..config import ModelConfig, YarnConfig
from . import ncp_olmo3
from .stored_config import check_switches, number, refuse

MODEL_TYPE = "olmo3"
FULL, WINDOWED = "full_attention", "sliding_attention"
SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "intermediate_size": "ffn_width",
    "num_hidden_layers": "decoder_layers",
}
SWITCHES = {"hidden_act": "silu", "attention_bias": False, "attention_dropout": 0.0, "tie_word_embeddings": False}
YARN_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_length",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "attention_factor": "attention_factor",
}
#: What transformers assumes where a config is silent.
DEFAULTS = {"rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 500_000.0}


def fits(config: ModelConfig) -> bool:
    return not config.has_concepts and config.routes == "none" and config.qk_norm == "full"


def stored_tensors(name: str, shape: tuple[int, ...], config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The released names, without their `decoder.`, and under `model.` but for the head."""
    (stored,) = ncp_olmo3.stored_tensors(name, shape, config)
    return {re.sub(r"^(?!lm_head\.)(decoder\.)?", "model.", stored): shape}


def _layer_types(config: ModelConfig) -> list[str]:
    return [FULL if window is None else WINDOWED for window in config.windows(config.decoder_layers)]


def write_config(config: ModelConfig, context: int) -> dict[str, Any]:
    base = {"rope_type": "default", "rope_theta": config.rope_base}
    yarn = None
    if config.yarn is not None:
        values = asdict(config.yarn)
        yarn = {key: values[field] for key, field in YARN_KEYS.items() if values[field] is not None}
        yarn["rope_type"] = "yarn"
    return {
        "architectures": ["Olmo3ForCausalLM"],
        "model_type": MODEL_TYPE,
        **{key: getattr(config, field) for key, field in SIZES.items()},
        **SWITCHES,
        "num_key_value_heads": config.heads,
        "max_position_embeddings": context,
        "rms_norm_eps": config.norm_eps,
        "sliding_window": (config.window or context) + 1,  # theirs counts the token itself
        "layer_types": _layer_types(config),
        "rope_parameters": {FULL: base | (yarn or {}), WINDOWED: base},
        # The same again, as transformers 4 reads it.
        "rope_theta": config.rope_base,
        "rope_scaling": yarn,
    }


def read_config(stored: Mapping[str, Any]) -> ModelConfig:
    stored = DEFAULTS | dict(stored)
    config = ModelConfig(
        **{field: number(stored, key, int) for key, field in SIZES.items()},
        encoder_layers=0,
        concept_layers=0,
        routes="none",
        qk_norm="full",
        norm_eps=number(stored, "rms_norm_eps", float),
        window=None if stored["sliding_window"] is None else number(stored, "sliding_window", int) - 1,
    )
    _read_rotary(stored, config)
    config.check()
    _read_layer_types(stored, config)
    sized = {"num_key_value_heads": config.heads, "head_dim": config.head_size}
    check_switches(stored, SWITCHES | {key: wanted for key, wanted in sized.items() if stored.get(key) is not None})
    return config


def _read_layer_types(stored: Mapping[str, Any], config: ModelConfig) -> None:
    if (wanted := stored.get("layer_types")) is None:
        config.last_layer_full = False
        return
    for every in (4, *range(1, config.decoder_layers + 2)):
        for last_layer_full in None, False:
            config.full_attention_every, config.last_layer_full = every, last_layer_full
            if _layer_types(config) == wanted:
                return
    raise refuse("layer_types", wanted, f"{FULL} in every n-th layer, and perhaps in the last")


def _section(stored: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := stored.get(key) or {}, dict):
        raise refuse(key, section, "a JSON object")
    return section


def _read_rotary(stored: Mapping[str, Any], config: ModelConfig) -> None:
    """transformers has stored it in three ways. In each, YaRN is meant for the full-attention layers."""
    given, base = _section(stored, "rope_parameters"), {"rope_theta": stored["rope_theta"]}
    by_layer = FULL in given or WINDOWED in given
    full = base | (_section(given, FULL) if by_layer else given) | _section(stored, "rope_scaling")
    config.rope_base = float(number(full, "rope_theta", int, float))
    plain = {"rope_type": "default", "rope_theta": config.rope_base, "partial_rotary_factor": 1.0}
    if by_layer:
        check_switches(base | _section(given, WINDOWED), plain)
    kind = full.get("rope_type", full.get("type", "default"))
    if kind not in ("default", "yarn"):
        raise refuse("rope_type", kind, "default or yarn")
    check_switches(stored, {"partial_rotary_factor": 1.0})
    check_switches(full, {"partial_rotary_factor": 1.0, "mscale": None, "mscale_all_dim": None, "truncate": True})
    if kind == "yarn":
        needed = ("factor", "original_max_position_embeddings")
        keys = [key for key in YARN_KEYS if key in needed or full.get(key) is not None]
        config.yarn = YarnConfig(**{YARN_KEYS[key]: number(full, key, int, float) for key in keys})
