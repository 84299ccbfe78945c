"""Packages that only some features need."""

import importlib
from typing import Any

from .errors import InputError

#: The extra of pyproject.toml that installs each.
EXTRAS = {
    "aiohttp": "data",
    "datasets": "data",
    "pyarrow": "data",
    "s3fs": "data",
    "evaluate": "eval",
    "lm_eval": "eval",
    "torchao": "float8",
    "peft": "lora",
    "matplotlib": "report",
    "scipy": "report",
    "wandb": "wandb",
}


def needed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(f"this needs {package}: pip install 'ncp-pretrain[{EXTRAS[package]}]' ({error})") from None
