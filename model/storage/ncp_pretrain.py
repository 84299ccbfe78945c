"""Our own folder format, for the models that another program would misread in its format."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from ...errors import InputError
from ..config import ModelConfig
from ..user_code import stored_name
from .stored_config import INERT_FIELDS, auto_map, fields_in_use, number

MODEL_TYPE = "ncp_pretrain"
FORMAT_VERSION = 1
#: The fields that the modelling file implements. A model that uses any other loads through `ncp.model.hf` alone.
FIELDS = frozenset(
    {
        *("vocab_size", "width", "heads", "ffn_width", "encoder_layers", "concept_layers", "decoder_layers"),
        *("routes", "merge", "chunk", "segments", "codes", "grafted", "window", "full_attention_every"),
        *("last_layer_full", "rope_base", "norm_eps", "qk_norm", "kv_heads", "head_dim", "pre_norm", "qkv_bias"),
        *("tie_embeddings", "yarn", "yarn.factor", "yarn.original_length", "yarn.beta_fast", "yarn.beta_slow"),
        *("yarn.attention_factor", "yarn.concept_length", "llama3_rope", "llama3_rope.factor"),
        *("llama3_rope.original_length", "llama3_rope.slow_turns", "llama3_rope.fast_turns"),
    }
)


def fits(config: ModelConfig) -> bool:
    return True


def stored_tensors(name: str, shape: tuple[int, ...], config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: shape}


def write_config(config: ModelConfig, context: int) -> dict[str, Any]:
    # Where the files lay on this machine is nobody's business.
    parts = {name: replace(part, file=stored_name(part)) for name, part in config.parts.items()}
    stands_alone = set(fields_in_use(config)) <= FIELDS | INERT_FIELDS
    return {
        "architectures": ["NCPForCausalLM"],
        "model_type": MODEL_TYPE,
        **({"auto_map": auto_map("NCPConfig", "NCPForCausalLM")} if stands_alone else {}),
        "format_version": FORMAT_VERSION,
        "max_position_embeddings": context,
        "model": asdict(replace(config, parts=parts)),
    }


def read_config(stored: Mapping[str, Any]) -> ModelConfig:
    if (version := number(stored, "format_version", int)) > FORMAT_VERSION:
        raise InputError(
            f"config.json has format_version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade ncp-pretrain"
        )
    try:
        config = ModelConfig.from_dict(stored["model"])
        config.check()
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the model section of config.json is missing or damaged: {error}") from None
    return config
