"""The folder format of the released NCP-ArchPreview models: its config keys and tensor names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..config import ModelConfig
from .stored_config import auto_map, check_switches, number, refuse

MODEL_TYPE = "ncp_olmo3"

#: Our field for each key that is a plain size.
SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "ffn_hidden_size": "ffn_width",
    "conceptlm_encoder_layers": "encoder_layers",
    "conceptlm_special_layers": "concept_layers",
    "conceptlm_decoder_layers": "decoder_layers",
    "conceptlm_chunk_size": "chunk",
    "conceptlm_v22_vq_num_codebooks": "segments",
    "conceptlm_v22_vq_codebook_size": "codes",
    "window_attn_skip_freq": "full_attention_every",
}

FIELDS = frozenset(
    {
        *SIZES.values(),
        *("window", "last_layer_full", "rope_base", "norm_eps", "qk_norm", "merge", "routes", "kv_heads", "head_dim"),
    }
)

#: Switches of the architecture, with the one value of each that we implement.
SWITCHES: dict[str, Any] = {
    "conceptlm_backbone": "olmo3",
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
    "qk_layernorm": True,
    "position_embedding_type": "rope",
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "conceptlm_shift_feature": True,
    "conceptlm_chunk_merge_method": "meanpooling",
    "conceptlm_layer_norm_option": "normed_add",
    "conceptlm_hlm_attention_mode": "backbone_window",
    "conceptlm_hlm_ffn_hidden_size": None,
    "conceptlm_v21_dd_self_dd_mode": "dd",
    "conceptlm_v21_dd_encoder_self_dd": True,
    "conceptlm_v21_dd_encoder_self_dd_every_n_layers": 1,
    "conceptlm_v21_dd_encoder_self_dd_hidden_size": 0,
    "conceptlm_v21_dd_encoder_self_dd_use_layernorm": False,
    "conceptlm_v21_dd_concept_self_dd": True,
    "conceptlm_v21_dd_concept_self_dd_every_n_layers": 1,
    "conceptlm_v21_dd_concept_self_dd_hidden_size": 0,
    "conceptlm_v21_dd_concept_self_dd_use_layernorm": False,
    "conceptlm_v21_dd_two_route_add": True,
    "conceptlm_v21_dd_two_route_add_concept_source": "final",
    "conceptlm_v21_dd_two_route_add_enable_raw_concept_route": False,
    "conceptlm_v21_dd_two_route_add_enable_final_concept_route": True,
    "conceptlm_v21_dd_two_route_add_every_n_layers": 1,
    "conceptlm_v21_dd_two_route_add_decoder_hidden_size": 0,
    "conceptlm_v21_dd_two_route_add_concept_hidden_size": 0,
    "conceptlm_v21_dd_two_route_add_disable_decoder_dd": False,
    "conceptlm_v21_dd_two_route_add_decoder_use_layernorm": False,
    "conceptlm_v21_dd_two_route_add_decoder_use_softmax": True,
    "conceptlm_v21_dd_two_route_add_concept_use_layernorm": True,
    "conceptlm_v21_enable_concept_read_encoder": True,
    "conceptlm_v21_enable_decoder_read_encoder": True,
    "conceptlm_v21_enable_decoder_read_concept": True,
    "conceptlm_v21_residual_flow_route_hidden_size": 0,
    "conceptlm_v21_residual_flow_route_use_softmax": True,
    "conceptlm_v21_residual_flow_source_use_layernorm": True,
    "conceptlm_v21_residual_flow_shared_source_norm": True,
    "conceptlm_v21_final_read_concept_gate": True,
}

#: Rewrites from our parameter names to theirs, all applied in order. {} stands for each segment.
NAMES = (
    (r"^embed\.", "embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"^encoder\.blocks\.", "encoder.layers."),
    (r"^encoder\.routers\.", "dd_encoder_self_dd.depth_dds."),
    (r"^concepts\.input_norm\.", "concept_vq_input_norm."),
    (r"^concepts\.stack\.blocks\.", "concept_predictor.hlm_block.layers."),
    (r"^concepts\.stack\.routers\.", "concept_predictor.concept_self_dd.depth_dds."),
    (r"^concepts\.encoder_reads\.", "concept_predictor.concept_read_encoder/"),
    (r"^concepts\.norm\.", "concept_predictor.hlm_block.norm."),
    (r"^concepts\.heads\.", "concept_predictor.prediction_heads.{}."),
    (r"^concepts\.codebooks$", "concept_quantizer.codebook.{}"),
    (r"^decoder\.token_norm\.", "fusion_tok_norm."),
    (r"^decoder\.fusion_norm\.", "fusion_hl_norm."),
    (r"^decoder\.fusion_scale$", "fusion_norm_alpha"),
    (r"^decoder\.gates$", "final_read_concept_gate_logits"),
    (r"^decoder\.stack\.blocks\.", "decoder.layers."),
    (r"^decoder\.stack\.routers\.", "dd_two_route_add.decoder_dds."),
    (r"^decoder\.forecast_norms\.(\d+)\.", r"dd_two_route_add.concept_routes.\1.concept_norm."),
    (r"^decoder\.forecast_diags\.(\d+)$", r"dd_two_route_add.concept_routes.\1.final_diag"),
    (r"^decoder\.(encoder|concept)_reads\.", r"decoder_read_\1/"),
    (r"/norm\.", "_shared_source_norm."),
    (r"/routers\.", "_routes."),
    (r"/diags\.(\d+)$", r"_routes.\1.residual_diag"),
    (r"\.first$", ".w1.weight"),
    (r"\.second$", ".w2.weight"),
    (r"\.static$", ".static_a"),
    (r"\.attention\.([qk])(?:uery|ey)_norm\.", r".self_attn.\1_norm."),
    (r"\.attention\.([qkvo])(?:uery|ey|alue|utput)\.", r".self_attn.\1_proj."),
    (r"\.feed_forward\.(gate|up|down)\.", r".mlp.\1_proj."),
    (r"\.attention_norm\.", ".post_attention_layernorm."),
    (r"\.feed_forward_norm\.", ".post_feedforward_layernorm."),
)


def stored_tensors(name: str, shape: tuple[int, ...], config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The tensors, with their shapes, that one of our parameters is stored as, in order."""
    stored = name
    for pattern, replacement in NAMES:
        stored = re.sub(pattern, replacement, stored)
    if "{}" not in stored:
        return {stored: () if name == "decoder.fusion_scale" else shape}
    part = shape[1:] if name == "concepts.codebooks" else (config.codes, *shape[1:])
    return {stored.format(segment): part for segment in range(config.segments)}


def read_config(stored: Mapping[str, Any]) -> ModelConfig:
    sizes = {field: number(stored, key, int) for key, field in SIZES.items()}
    config = ModelConfig(
        **sizes,
        rope_base=float(number(stored, "rotary_base", int, float)),
        norm_eps=number(stored, "layernorm_epsilon", float),
        merge=stored.get("conceptlm_v22_vq_merge_mode", ""),
    )
    if config.merge not in ("softmax", "raw_logits"):
        raise refuse("conceptlm_v22_vq_merge_mode", config.merge, "softmax or raw_logits")
    match stored.get("window_size"):
        case [int(earlier), 0] if earlier > 0:
            config.window = earlier
        case other:
            raise refuse("window_size", other, "[earlier positions, 0]")
    config.check()

    norm_size = stored.get("qk_norm_weight_size")
    implied_mode = "full_hidden" if norm_size in (None, config.width) else "per_head"
    mode = stored.get("qk_norm_mode") or implied_mode
    if mode not in ("full_hidden", "per_head"):
        raise refuse("qk_norm_mode", mode, "full_hidden or per_head")
    config.qk_norm = "full" if mode == "full_hidden" else "per_head"

    implied = {
        "num_layers": config.encoder_layers + config.decoder_layers,
        "num_query_groups": config.heads,
        "kv_channels": config.head_size,
        "qk_norm_weight_size": norm_size and (config.width if config.qk_norm == "full" else config.head_size),
        "rope_scaling": None,
    }
    check_switches(stored, SWITCHES | implied)
    return config


def fits(config: ModelConfig) -> bool:
    """Whether the authors' runtime computes this architecture. It takes `softmax` and then merges raw logits."""
    theirs = replace(config, last_layer_full=False)
    return (
        config.routes_across
        and config.merge == "raw_logits"
        and config.encoder_layers > 1  # or the concept stack has no encoder layer to read
        and config.qk_norm != "none"
        and config.key_width == config.query_width == config.width
        and all(config.windows(stack) == theirs.windows(stack) for stack in ("encoder", "concepts", "decoder"))
    )


def write_config(config: ModelConfig, context: int) -> dict[str, Any]:
    if config.window is None:
        config = replace(config, window=context, full_attention_every=1)
    return {
        "architectures": ["NCPOlmo3ForCausalLM"],
        "model_type": MODEL_TYPE,
        "auto_map": auto_map("NCPOlmo3Config", "NCPOlmo3ForCausalLM"),
        "weight_key_format": "huggingface_state_dict",
        **{key: getattr(config, field) for key, field in SIZES.items()},
        "num_layers": config.encoder_layers + config.decoder_layers,
        "num_query_groups": config.heads,
        "kv_channels": config.head_size,
        "max_sequence_length": context,
        "max_position_embeddings": context,
        "layernorm_epsilon": config.norm_eps,
        "qk_norm_mode": "full_hidden" if config.qk_norm == "full" else "per_head",
        "qk_norm_weight_size": config.width if config.qk_norm == "full" else config.head_size,
        "rotary_base": config.rope_base,
        "window_size": [config.window, 0],
        "conceptlm_fusion_norm_alpha_init": 0.1,
        "conceptlm_v22_vq_merge_mode": config.merge,
        **SWITCHES,
    }
