"""Our own folder format, for the models that another program would misread in its format."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from ...errors import InputError
from ..config import ModelConfig
from ..user_code import stored_name
from .stored_config import auto_map, number

MODEL_TYPE = "ncp_pretrain"
FORMAT_VERSION = 1


def fits(config: ModelConfig) -> bool:
    return True


def stored_tensors(name: str, shape: tuple[int, ...], config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: shape}


def write_config(config: ModelConfig, context: int) -> dict[str, Any]:
    # Where the files lay on this machine is nobody's business.
    parts = {name: replace(part, file=stored_name(part)) for name, part in config.parts.items()}
    return {
        "architectures": ["NCPForCausalLM"],
        "model_type": MODEL_TYPE,
        **({} if parts else {"auto_map": auto_map("NCPConfig", "NCPForCausalLM")}),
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
