"""The folder formats of transformers' own types: Llama, Qwen2, Qwen3, OLMo-2 and OLMo-3, all settings of one block."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from ..config import Llama3RopeConfig, ModelConfig, YarnConfig
from . import ncp_olmo3
from .stored_config import check_switches, number, refuse

FULL, WINDOWED = "full_attention", "sliding_attention"
SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "intermediate_size": "ffn_width",
    "num_hidden_layers": "decoder_layers",
}
#: Options of theirs, with the one value of each that we implement.
SWITCHES = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "attention_dropout": 0.0}
ROPE_SWITCHES = {"partial_rotary_factor": 1.0, "mscale": None, "mscale_all_dim": None, "truncate": True}
#: Our field for each key of a `rope_type`.
YARN_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_length",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "attention_factor": "attention_factor",
}
LLAMA3_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_length",
    "low_freq_factor": "slow_turns",
    "high_freq_factor": "fast_turns",
}
#: Without concepts and routes, which `fits` requires, these change nothing.
CONCEPT_FIELDS = ("grafted", "merge", "chunk", "segments", "codes", "yarn.concept_length")
PRE_NORM_NAMES = {
    "post_attention_layernorm": "input_layernorm",
    "post_feedforward_layernorm": "post_attention_layernorm",
}


@dataclass(frozen=True)
class Family:
    MODEL_TYPE: str
    class_name: str
    #: The settings of the block that make it this family.
    block: dict[str, Any]
    #: What transformers assumes where a config is silent.
    defaults: dict[str, Any]

    FIELDS: ClassVar[frozenset[str]] = frozenset(
        {
            *SIZES.values(),
            *("kv_heads", "head_dim", "tie_embeddings", "norm_eps", "rope_base", "pre_norm", "qk_norm", "qkv_bias"),
            *("window", "full_attention_every", "last_layer_full", "encoder_layers", "concept_layers", "routes"),
            *("yarn", *(f"yarn.{field}" for field in YARN_KEYS.values())),
            *("llama3_rope", *(f"llama3_rope.{field}" for field in LLAMA3_KEYS.values())),
            *CONCEPT_FIELDS,
        }
    )

    @property
    def has_windows(self) -> bool:
        return "sliding_window" in self.defaults

    @property
    def has_rope_by_layer(self) -> bool:
        return self.MODEL_TYPE == "olmo3"

    def fits(self, config: ModelConfig) -> bool:
        is_windowed = WINDOWED in _layer_types(config)
        return (
            not config.has_concepts
            and config.routes == "none"
            and all(getattr(config, key) == value for key, value in self.block.items())
            and (self.has_windows or not is_windowed)
            and (self.has_rope_by_layer or not (is_windowed and config.yarn))
            and not (self.has_rope_by_layer and config.llama3_rope)
            and (self.MODEL_TYPE != "llama" or config.width % config.heads == 0)
        )

    def stored_tensors(self, name: str, shape: tuple[int, ...], config: ModelConfig) -> dict[str, tuple[int, ...]]:
        """The released names, without their `decoder.`, and under `model.` but for the head."""
        (stored,) = ncp_olmo3.stored_tensors(name, shape, config)
        if config.pre_norm:
            stored = ".".join(PRE_NORM_NAMES.get(part, part) for part in stored.split("."))
        return {re.sub(r"^(?!lm_head\.)(decoder\.)?", "model.", stored): shape}

    def write_config(self, config: ModelConfig, context: int) -> dict[str, Any]:
        base, scaling = {"rope_type": "default", "rope_theta": config.rope_base}, _written_scaling(config)
        rope = base | (scaling or {})
        written = {
            "architectures": [self.class_name],
            "model_type": self.MODEL_TYPE,
            **{key: getattr(config, field) for key, field in SIZES.items()},
            **SWITCHES,
            "num_key_value_heads": config.key_value_heads,
            "head_dim": config.head_size,
            "tie_word_embeddings": config.tie_embeddings,
            "max_position_embeddings": context,
            "rms_norm_eps": config.norm_eps,
            "rope_parameters": {FULL: rope, WINDOWED: base} if self.has_rope_by_layer else rope,
            # The same again, as transformers 4 reads it.
            "rope_theta": config.rope_base,
            # With transformers 4, vLLM refuses rope parameters by layer type unless this key overrides them.
            "rope_scaling": scaling or ({"rope_type": "default"} if self.has_rope_by_layer else None),
        }
        if self.has_windows:
            written["sliding_window"] = (config.window or context) + 1  # theirs counts the token itself
            written["layer_types"] = _layer_types(config)
        if "use_sliding_window" in self.defaults:
            written["use_sliding_window"] = WINDOWED in _layer_types(config)
        return written

    def read_config(self, stored: Mapping[str, Any]) -> ModelConfig:
        stored = self.defaults | dict(stored)
        check_switches(stored, SWITCHES | {"partial_rotary_factor": 1.0, "rope_interleaved": False})
        is_windowed = self.has_windows and stored["sliding_window"] and stored.get("use_sliding_window", True)
        config = ModelConfig(
            **{field: number(stored, key, int) for key, field in SIZES.items()},
            **self.block,
            encoder_layers=0,
            concept_layers=0,
            routes="none",
            norm_eps=number(stored, "rms_norm_eps", float),
            window=number(stored, "sliding_window", int) - 1 if is_windowed else None,
            tie_embeddings=bool(stored.get("tie_word_embeddings")),
            export_type=self.MODEL_TYPE if self.MODEL_TYPE in ("olmo2", "qwen2") else None,
        )
        if stored.get("num_key_value_heads") not in (None, config.heads):
            config.kv_heads = number(stored, "num_key_value_heads", int)
        if stored.get("head_dim") is not None and number(stored, "head_dim", int) * config.heads != config.width:
            config.head_dim = stored["head_dim"]
        self._read_rope(stored, config)
        config.check()
        if self.has_windows:
            _read_layer_types(stored, config)
        if not self.fits(config):
            raise refuse("rope_scaling", _written_scaling(config), "null in a model with such windows")
        return config

    def _read_rope(self, stored: Mapping[str, Any], config: ModelConfig) -> None:
        """transformers has stored it in three ways. In each, OLMo-3's YaRN is meant for the full-attention layers."""
        given, base = _section(stored, "rope_parameters"), {"rope_theta": stored["rope_theta"]}
        by_layer = FULL in given or WINDOWED in given
        full = base | (_section(given, FULL) if by_layer else given) | _section(stored, "rope_scaling")
        config.rope_base = float(number(full, "rope_theta", int, float))
        if by_layer:
            plain = {"rope_type": "default", "rope_theta": config.rope_base, "partial_rotary_factor": 1.0}
            check_switches(base | _section(given, WINDOWED), plain)
        kinds = ["default", "yarn", *["llama3"] * (not self.has_rope_by_layer)]
        if (kind := full.get("rope_type", "default")) not in kinds:
            raise refuse("rope_type", kind, " or ".join(kinds))
        check_switches(full, ROPE_SWITCHES)
        if kind == "yarn":
            needed = ("factor", "original_max_position_embeddings")
            keys = [key for key in YARN_KEYS if key in needed or full.get(key) is not None]
            config.yarn = YarnConfig(**{YARN_KEYS[key]: number(full, key, int, float) for key in keys})
        elif kind == "llama3":
            values = {field: number(full, key, int, float) for key, field in LLAMA3_KEYS.items()}
            config.llama3_rope = Llama3RopeConfig(**values)


_OLMO = {"pre_norm": False, "qk_norm": "full", "qkv_bias": False}
_LLAMA = {"pre_norm": True, "qk_norm": "none", "qkv_bias": False}
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
_QWEN = _DEFAULTS | {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096}
FAMILIES = (
    Family("olmo3", "Olmo3ForCausalLM", _OLMO, {"rms_norm_eps": 1e-5, "rope_theta": 500_000.0, "sliding_window": 4096}),
    Family("olmo2", "Olmo2ForCausalLM", _OLMO, _DEFAULTS | {"rms_norm_eps": 1e-5}),
    Family("llama", "LlamaForCausalLM", _LLAMA, _DEFAULTS),
    Family("qwen2", "Qwen2ForCausalLM", _LLAMA | {"qkv_bias": True}, _QWEN),
    Family("qwen3", "Qwen3ForCausalLM", _LLAMA | {"qk_norm": "per_head"}, _QWEN | {"head_dim": 128}),
)


def _layer_types(config: ModelConfig) -> list[str]:
    return [FULL if window is None else WINDOWED for window in config.windows("decoder")]


def _written_scaling(config: ModelConfig) -> dict[str, Any] | None:
    for kind, scaling, keys in ("yarn", config.yarn, YARN_KEYS), ("llama3", config.llama3_rope, LLAMA3_KEYS):
        if scaling is not None:
            values = asdict(scaling)
            return {key: values[field] for key, field in keys.items() if values[field] is not None} | {
                "rope_type": kind
            }
    return None


def _read_layer_types(stored: Mapping[str, Any], config: ModelConfig) -> None:
    wanted, depth = stored.get("layer_types"), config.decoder_layers
    if wanted is None and "use_sliding_window" in stored:  # Qwen's first layers see the whole past
        first = number({"max_window_layers": 28} | dict(stored), "max_window_layers", int) if config.window else depth
        wanted = [FULL if layer < first else WINDOWED for layer in range(depth)]
    if wanted is None:
        config.last_layer_full = False
        return
    for every in (4, *range(1, depth + 2)):
        for last_layer_full in None, False:
            config.full_attention_every, config.last_layer_full = every, last_layer_full
            if _layer_types(config) == wanted:
                return
    raise refuse("layer_types", wanted, f"{FULL} in every n-th layer, and perhaps in the last")


def _section(stored: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := stored.get(key) or {}, dict):
        raise refuse(key, section, "a JSON object")
    return {"rope_type": section["type"]} | section if "type" in section else section  # its older name
