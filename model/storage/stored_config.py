"""Reading a config.json, with errors that name the key at fault."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import InputError

#: The module that an export of our own types carries for transformers.
MODELLING = "modeling_ncp"


def auto_map(config_class: str, model_class: str) -> dict[str, str]:
    return {"AutoConfig": f"{MODELLING}.{config_class}", "AutoModelForCausalLM": f"{MODELLING}.{model_class}"}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


def refuse(key: str, value: Any, wanted: str) -> InputError:
    return InputError(f"config.json has {key} = {value!r}, which is not implemented: it must be {wanted}")


def number(stored: Mapping[str, Any], key: str, *types: type) -> Any:
    if key not in stored:
        raise InputError(f"config.json lacks {key}")
    if type(stored[key]) not in types:
        raise refuse(key, stored[key], "a number" if float in types else "a whole number")
    return stored[key]


def check_switches(stored: Mapping[str, Any], implemented: Mapping[str, Any]) -> None:
    """Each of these keys is absent, or has the one value that we implement."""
    for key, wanted in implemented.items():
        if stored.get(key, wanted) != wanted:
            raise refuse(key, stored[key], repr(wanted))
