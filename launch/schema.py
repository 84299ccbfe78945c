"""The keys of a recipe and their types: merges layers of settings, resolves references, and builds the sections."""

import difflib
import re
import types
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from itertools import count
from typing import Any, get_args, get_origin, get_type_hints

from ..errors import InputError
from ..settings import nearest, require, whole_number
from ..yaml_files import MOST_BYTES, MOST_DEPTH, MOST_VALUES, parse_yaml
from .config import Recipe

#: Settings as a YAML file nests them.
Tree = dict[str, Any]
#: Marks a value that a later layer must give.
REQUIRED = "???"
MOST_REFERENCES = 10_000
_SECTIONS = "|".join(section.name for section in fields(Recipe) if section.compare)
#: Only ${section.key} refers to another value. Any other ${...}, as in a shell line, is text.
_REFERENCE = re.compile(rf"(\\?)\$\{{((?:{_SECTIONS})\.[\w.]+)\}}")
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0"), False
)
_CONVERTERS: dict[Any, Any] = {int: whole_number, float: float, str: str, bool: lambda text: _BOOLEANS[text.lower()]}
_TYPE_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


def without_none(kind: Any) -> Any:
    if get_origin(kind) is types.UnionType:
        return next(each for each in get_args(kind) if each is not types.NoneType)
    return kind


@cache
def types_of(schema: Any) -> dict[str, Any]:
    """Return the type of each key of a section, or nothing for any other type.

    A field that `repr` hides is bookkeeping, and not a key.
    """
    if not is_dataclass(schema):
        return {}
    hints = get_type_hints(schema)
    return {each.name: hints[each.name] for each in fields(schema) if each.repr}


def keys_of(schema: Any, prefix: str = "") -> Iterator[str]:
    for name, kind in types_of(schema).items():
        yield prefix + name
        yield from keys_of(without_none(kind), f"{prefix}{name}.")


def _is_mapping(kind: Any) -> bool:
    return is_dataclass(kind) or get_origin(kind) is dict


def _type_below(kind: Any, path: list[str], depth: int) -> Any:
    """Return the type of `path[depth]`, whose holder has the type `kind`. The key must exist."""
    if kind is Any or get_origin(kind) is dict:
        return Any if kind is Any else get_args(kind)[1]
    known = types_of(kind)
    if path[depth] not in known:
        raise InputError(f"unknown key {'.'.join(path)}{_nearest_key(path, depth, list(known))}")
    return known[path[depth]]


def _nearest_key(parts: list[str], depth: int, siblings: list[str]) -> str:
    """Names are compared without their sections, whose letters would make any two keys look alike."""
    keys = list(keys_of(Recipe))
    beside = {name: ".".join([*parts[:depth], name, *parts[depth + 1 :]]) for name in siblings}
    same_name = [each for each in keys if each.rpartition(".")[2] == parts[-1].lower()]
    anywhere = {each.rpartition(".")[2]: each for each in reversed(keys)}
    found = [beside[name] for name in nearest(parts[depth], beside) if beside[name] in keys or not same_name]
    found = same_name if len(same_name) == 1 else found or same_name
    found = found or [anywhere[name] for name in difflib.get_close_matches(parts[-1], anywhere, 1, 0.85)]
    return f"; did you mean {found[0]}?" if found else ""


def split_key(key: str, is_whole_entry: bool = False) -> tuple[list[str], Any]:
    """Return the path and the type of a dotted key. The name of an entry, such as dolma-v1.7, may itself hold dots.

    The name of an entry with keys of its own ends before the first of them. Without one, the last part is taken for
    a misspelled key, unless the value `is_whole_entry`.
    """
    path, depth = key.split("."), 0
    require(len(path) <= MOST_DEPTH, f"a key has more than {MOST_DEPTH} parts")
    kind: Any = Recipe
    while depth < len(path):
        if get_origin(kind) is dict and (entry := get_args(kind)[1]) is not Any:
            own_keys = types_of(entry)
            last = len(path) - 1 if own_keys and not is_whole_entry else len(path)
            end = next((at for at in range(depth + 1, len(path)) if path[at] in own_keys), max(last, depth + 1))
            path[depth:end] = [".".join(path[depth:end])]
        kind, depth = without_none(_type_below(kind, path, depth)), depth + 1
    return path, kind


def parse_override(text: str) -> Tree:
    key, equals, raw = text.partition("=")
    require(equals and key, f"an override is written key=value, not {text!r}")
    path, kind = split_key(key, raw == "null" or re.match(r"\{[^}]*: ", raw) is not None)
    is_text = kind is str or (kind == list[str] and not raw.startswith("["))
    value: Any = raw if is_text and raw not in ("null", "") else parse_yaml(raw, text)
    for part in reversed(path):
        value = {part: value}
    return value


def merge(tree: Tree, layer: Tree, kind: Any = Recipe, path: tuple[str, ...] = ()) -> None:
    """Merge a layer into the tree, checking each key and value. Null resets a mapping, or removes an entry of one."""
    for name, value in layer.items():
        here = (*path, name)
        declared = _type_below(kind, list(here), len(path))
        inner, key = without_none(declared), ".".join(here)
        if value == REQUIRED or (value is None and not path) or (inner == dict[str, Any] and not value):
            continue
        if inner is Any:  # This is an option, which its part checks.
            if isinstance(value, dict) and isinstance(tree.get(name), dict):
                merge(tree[name], value, Any, here)
            else:
                tree[name] = deepcopy(value)
        elif value is None and not is_dataclass(kind):
            tree.pop(name, None)
        elif not _is_mapping(inner):
            tree[name] = value if _REFERENCE.search(str(value)) else converted(value, declared, key)
        elif value is None or (value == {} and not is_dataclass(inner)):
            tree[name] = asdict(kind())[name]
        else:
            require(isinstance(value, dict), f"{key} must hold keys and values, not {value!r}")
            if tree.get(name) is None:
                tree[name] = asdict(inner())
            merge(tree[name], value, inner, here)


def converted(value: Any, declared: Any, key: str) -> Any:
    """Convert a value, or a tree of them, to its declared type."""
    kinds = get_args(declared) if get_origin(declared) is types.UnionType else (declared,)
    kind = kinds[0]
    if kind is Any or (value is None and types.NoneType in kinds):
        return value
    if _is_mapping(kind):
        inner = {name: _type_below(kind, [name], 0) for name in value}
        values = {name: converted(value[name], inner[name], f"{key}.{name}".lstrip(".")) for name in value}
        return values if get_origin(kind) is dict else kind(**values)
    if get_origin(kind) is list:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        is_flat = get_origin(get_args(kind)[0]) is not list
        require(is_flat or all(isinstance(item, list | tuple) for item in items), f"{key} takes a list of lists")
        return [converted(item, get_args(kind)[0], key) for item in items]
    require(not isinstance(value, dict | list | set | bytes), f"{key} takes one value, not {value!r}")
    for each in kinds if value is not None else ():
        try:
            return _CONVERTERS[each](str(value))
        except (ValueError, KeyError):
            continue
    raise InputError(f"{key} must be {_TYPE_NAMES[kind]}, not {'null' if value is None else repr(value)}")


def with_references_resolved(tree: Tree) -> Tree:
    """Replace each ${section.key} by that key's value. A backslash before it keeps it as text."""
    visits = characters = 0
    look_ups, too_many = count(), "its references expand to too many values"

    def look_up(key: str, chain: tuple[str, ...]) -> Any:
        require(key not in chain and len(chain) < MOST_DEPTH, f"${{{key}}} refers to itself")
        require(next(look_ups) < MOST_REFERENCES, too_many)
        value: Any = tree
        try:
            for name in split_key(key)[0]:
                value = value[name]
        except (InputError, KeyError, TypeError):
            raise InputError(f"${{{key}}} refers to a key that the recipe does not have") from None
        return resolve(value, (*chain, key))

    def resolve(value: Any, chain: tuple[str, ...]) -> Any:
        nonlocal visits, characters
        visits, characters = visits + 1, characters + (len(value) if isinstance(value, str) else 0)
        require(visits <= MOST_VALUES and characters <= 2 * MOST_BYTES, too_many)
        if isinstance(value, dict):
            return {name: resolve(each, chain) for name, each in value.items()}
        if isinstance(value, list):
            return [resolve(each, chain) for each in value]
        if not isinstance(value, str):
            return value
        if (whole := _REFERENCE.fullmatch(value)) and not whole[1]:
            return look_up(whole[2], chain)
        return _REFERENCE.sub(lambda match: match[0][1:] if match[1] else str(look_up(match[2], chain)), value)

    resolved: Tree = resolve(tree, ())
    return resolved
