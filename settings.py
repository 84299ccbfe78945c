"""Checks that the config dataclasses share. Each names the recipe key at fault."""

import difflib
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from decimal import Decimal
from typing import Any, TypeVar, get_type_hints

from .errors import InputError

Schema = TypeVar("Schema")
MOST_RANKS = 2**17


class NotesAssignments:
    """A base for config sections that records which fields were assigned after construction, even to equal values."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)["_assigned"] = vars(self).get("_assigned", frozenset()) | {name}
        super().__setattr__(name, value)


def take_assignments(section: object) -> frozenset[str]:
    """Return the names of the fields that were assigned since the last call."""
    return vars(section).pop("_assigned", frozenset())


def nearest(word: str, options: Iterable[str]) -> list[str]:
    """The option that a likely slip of the keys, or a shortened or lengthened name, stands for; or none."""
    options = list(options)
    word = word if any(each != each.lower() for each in options) else word.lower()
    related = [
        each for each in options if min(len(word), len(each)) > 2 and (each.startswith(word) or word.startswith(each))
    ]
    return difflib.get_close_matches(word, options, n=1, cutoff=0.7) or related[:1]


def suggestion(word: str, options: Iterable[str]) -> str:
    return "".join(f"; did you mean {each}?" for each in nearest(word, options))


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def whole_number(text: str) -> int:
    """Convert text such as 10000, 10_000 or 1e4 exactly. Raise ValueError for anything that is not a whole number."""
    with suppress(ArithmeticError):
        if (number := Decimal(text)).adjusted() < 40 and number == number.to_integral_value():
            return int(number)
    raise ValueError(f"{text!r} is not a whole number")


def checked(schema: type[Schema], values: Any, key: str) -> Schema:
    """A dataclass from keys and values, which OmegaConf converts to its fields' types. Text stays as it is."""
    from omegaconf import OmegaConf
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

    require(isinstance(values, dict), f"{key} must hold keys and values, not {values!r}")
    known, prefix = [each.name for each in fields(schema)], f"{key}." * bool(key)  # type: ignore[arg-type]
    for name in values:
        require(
            name in known,
            f"unknown key {prefix}{name}{suggestion(str(name), known)} (known: {', '.join(known) or 'none'})",
        )
    values = dict(values)
    try:
        for name, hint in get_type_hints(schema).items():
            if hint in (int, int | None) and isinstance(values.get(name), str):
                with suppress(ValueError):  # OmegaConf refuses 1e4, but words the error for anything else.
                    values[name] = whole_number(values[name])
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), _literal(values)))  # type: ignore[return-value]
    except MissingMandatoryValue as error:
        raise InputError(f"{prefix}{error.full_key} must be given") from None
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        name = str(getattr(error, "key", None))
        if name in values:
            kind = getattr(hint := get_type_hints(schema)[name], "__name__", hint)
            raise InputError(f"{prefix}{name} must be of type {kind}, not {values[name]!r}") from None
        raise InputError(
            f"{prefix}{getattr(error, 'full_key', '')}: {str(error).splitlines()[0]}".replace(".:", ":")
        ) from None


def _literal(value: Any) -> Any:
    """Escape each `${`, which OmegaConf would take for a reference."""
    if isinstance(value, dict):
        return {name: _literal(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_literal(each) for each in value]
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + "\\${", value) if isinstance(value, str) else value


def one_of(key: str, value: str, *options: str) -> None:
    require(value in options, f"{key} is {value!r}, not one of {', '.join(options)}{suggestion(value, options)}")


def at_least(section: str, config: object, least: float, *names: str) -> None:
    """Values of None, which mean "not set", pass."""
    for name in names:
        value = getattr(config, name)
        if value is not None:
            require(least <= value < math.inf, f"{section}.{name} must be at least {least}, not {value}")


def at_most(section: str, config: object, most: int, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None:
            require(value <= most, f"{section}.{name} must be at most {most:,}, not {value}")


def check_gpus(gpus: int) -> None:
    require(1 <= gpus <= MOST_RANKS, f"--gpus must be at least 1 and at most {MOST_RANKS:,}, not {gpus}")


def positive(section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None:
            require(0 < value < math.inf, f"{section}.{name} must be above 0, not {value}")
