"""Reading a config.json, with errors that name the key at fault."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError

#: The module that an export of our own types carries for transformers.
MODELLING = "modeling_ncp"
#: These fields of `ModelConfig` do not change what a trained model computes, so every format may leave them out.
INERT_FIELDS = frozenset({"init_std", "mtp", "export_type"})


def auto_map(config_class: str, model_class: str) -> dict[str, str]:
    return {"AutoConfig": f"{MODELLING}.{config_class}", "AutoModelForCausalLM": f"{MODELLING}.{model_class}"}


def fields_in_use(config: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of each field of a `ModelConfig` that differs from its default."""
    for field in fields(config):
        value = getattr(config, field.name)
        if value != (field.default if field.default_factory is MISSING else field.default_factory()):
            yield prefix + field.name
        if is_dataclass(value):
            yield from fields_in_use(value, f"{prefix}{field.name}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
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
