"""Checks that the config dataclasses share. Each names the recipe key at fault."""

import difflib
import math
from collections.abc import Iterable

from .errors import InputError


def nearest(word: str, options: Iterable[str]) -> list[str]:
    """The option that a likely slip of the keys, or a shortened or lengthened name, stands for; or none."""
    word, options = word.lower(), list(options)
    related = [
        each for each in options if min(len(word), len(each)) > 2 and (each.startswith(word) or word.startswith(each))
    ]
    return difflib.get_close_matches(word, options, n=1, cutoff=0.7) or related[:1]


def suggestion(word: str, options: Iterable[str]) -> str:
    return "".join(f"; did you mean {each}?" for each in nearest(word, options))


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def one_of(key: str, value: str, *options: str) -> None:
    require(value in options, f"{key} is {value!r}, not one of {', '.join(options)}{suggestion(value, options)}")


def at_least(section: str, config: object, least: float, *names: str) -> None:
    """Values of None, which mean "not set", pass."""
    for name in names:
        value = getattr(config, name)
        if value is not None:
            require(least <= value < math.inf, f"{section}.{name} must be at least {least}, not {value}")


def positive(section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None:
            require(0 < value < math.inf, f"{section}.{name} must be above 0, not {value}")
