"""From a YAML file, what it extends, and dotted overrides, to one checked recipe."""

import difflib
import os
import types
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import fields, is_dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, get_args, get_origin, get_type_hints

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..data.config import Locate, absolute_path, moved_with, path_or_name
from ..errors import InputError
from ..model.config import ROLES
from ..model.user_code import load_parts, stored_name
from ..settings import literal, nearest, require, suggestion
from ..train.dotted_keys import flat
from ..train.recipe import Provenance
from .config import Recipe

BUNDLED = Path(__file__).parents[1] / "configs"
MOST_BYTES = 2**22
#: Where some settings came from, and the settings.
Layer = tuple[str, dict[str, Any]]
_SECTIONS = "|".join(section.name for section in fields(Recipe) if section.compare)
#: In the recipe of a Slurm job: the keys that were typed when it was submitted.
TYPED = "typed"
#: Only ${section.key} refers to another value. Any other ${...}, as in a shell line, is text.
_NOT_A_REFERENCE = rf"\$\{{(?!(?:{_SECTIONS})\.[\w.]+\}})"


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert: YAML itself reads 12:00:00 and 007 as numbers."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {
        first: [each for each in resolvers if each[0].endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(content: str | bytes, source: str) -> Any:
    try:
        return yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not YAML text: {error}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    require(path.stat().st_size <= MOST_BYTES, f"{path} is over {MOST_BYTES >> 20} MiB, too large for a recipe")
    content = parse_yaml(path.read_bytes(), str(path)) or {}
    require(isinstance(content, dict), f"{path} must hold sections of keys and values")
    return content


def bundled_names(folder: Path = BUNDLED) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def find_file(name: str, folder: Path = Path(), bundled: Path = BUNDLED, kind: str = "recipe") -> Path:
    for path in folder / Path(name).expanduser(), bundled / f"{name}.yaml":
        if path.is_file():
            return path
    names = bundled_names(bundled)
    raise InputError(f"there is no {kind} {name}{suggestion(name, names)} (bundled: {', '.join(names)})")


def is_run(name: str) -> bool:
    return name not in bundled_names() and Path(name, "run.json").expanduser().is_file()


def _layers(path: Path, children: tuple[Path, ...] = ()) -> Iterator[Layer]:
    require(path.resolve() not in children, f"{path} extends itself")
    content = read_yaml(path)
    parents = content.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        yield from _layers(find_file(str(parent), path.parent), (*children, path.resolve()))
    parts = model.get("parts") if isinstance(model := content.get("model"), dict) else None
    for part in parts.values() if isinstance(parts, dict) else ():
        if isinstance(part, dict) and "file" in part:
            part["file"] = beside(path, part["file"])
    yield str(path), content


def beside(path: Path, file: Any) -> Any:
    """Code that a file names lies beside that file."""
    return str((path.parent / Path(file).expanduser()).absolute()) if isinstance(file, str) and file != "???" else file


def without_none(kind: Any) -> Any:
    if get_origin(kind) is types.UnionType:
        return next(each for each in get_args(kind) if each is not types.NoneType)
    return kind


def types_of(schema: Any) -> dict[str, Any]:
    return {name: kind for name, kind in get_type_hints(schema).items() if kind is not Provenance}


def keys_of(schema: Any, prefix: str = "") -> Iterator[str]:
    for name, kind in types_of(schema).items():
        yield prefix + name
        if is_dataclass(without_none(kind)):
            yield from keys_of(without_none(kind), f"{prefix}{name}.")


def _kind_of(key: str) -> Any:
    """The type of a dotted key, which must exist."""
    kind: Any = Recipe
    parts = key.split(".")
    for depth, part in enumerate(parts):
        if kind is Any or get_origin(kind) is dict:
            kind = Any if kind is Any else get_args(kind)[1]
            continue
        known = types_of(kind) if is_dataclass(kind) else {}
        if part not in known:
            raise InputError(f"unknown key {key}{_nearest_key(parts, depth, list(known))}")
        kind = without_none(known[part])
    return kind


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


def _prepared(value: Any, key: str, unset: list[str]) -> Any:
    """Checks every key, and readies the values for OmegaConf, which cannot itself unset a mapping or its entries."""
    kind = _kind_of(key) if key else Recipe
    if kind is Any:  # an option, which its part checks
        return literal(value, _NOT_A_REFERENCE)
    if kind == dict[str, Any] and not value:  # a part without options
        return {}
    is_entry = "." in key and get_origin(_kind_of(key.rpartition(".")[0])) is dict
    if (is_entry and value is None) or (get_origin(kind) is dict and value == {}):
        unset.append(key)
        return None
    if is_dataclass(kind) or get_origin(kind) is dict:
        require(isinstance(value, dict | None), f"{key} must hold keys and values, not {value!r}")
        unset += [key] * (value is None and "." in key)
        paths = {name: f"{key}.{name}".lstrip(".") for name in value or {}}
        ready = {name: _prepared(value[name], path, unset) for name, path in paths.items()}
        return {name: each for name, each in ready.items() if paths[name] not in unset}
    if get_origin(kind) is list and not isinstance(value, list):
        value = [] if value is None else [value]
    require(
        get_origin(kind) is list or not isinstance(value, dict | list),
        f"{key} takes one value, not {value!r}",
    )
    return literal(value, _NOT_A_REFERENCE)


def _override(text: str) -> dict[str, Any]:
    key, equals, raw = text.partition("=")
    require(equals and key, f"an override is written key=value, not {text!r}")
    kind = _kind_of(key)
    is_text = kind is str or (kind == list[str] and not raw.startswith("["))
    value: Any = raw if is_text and raw not in ("null", "") else parse_yaml(raw, text)
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _merged(layers: list[Layer], name: str) -> Recipe:
    merged, source = OmegaConf.structured(Recipe), ""
    defaults = deepcopy(merged)
    merged.run.name = literal(name)
    try:
        for source, layer in layers:
            unset: list[str] = []
            try:
                merged = OmegaConf.merge(merged, _prepared(layer, "", unset))
            except InputError as error:
                raise InputError(f"{source}: {error}") from None
            for holder, _, last in (key.rpartition(".") for key in unset):
                if get_origin(_kind_of(holder)) is dict:
                    OmegaConf.select(merged, holder).pop(last, None)
                else:
                    OmegaConf.select(merged, holder)[last] = OmegaConf.select(defaults, f"{holder}.{last}")
        source = name
        recipe: Any = OmegaConf.to_object(merged)
    except OmegaConfBaseException as error:
        raise InputError(f"{source}: {error.full_key}: {str(error).splitlines()[0]}") from None
    return recipe


def _locate(recipe: Recipe, locate: Locate) -> None:
    recipe.data, recipe.adapt = recipe.data.located(locate), recipe.adapt.located(locate)
    recipe.eval = recipe.eval.located(locate)
    if source := recipe.train.init_from:
        recipe.train.init_from = path_or_name(source, locate)


def _with_length_in_steps(layers: list[Layer], name: str) -> Recipe:
    """Of train.steps and train.tokens, the one that is given last counts. It stands in its layer as train.steps."""
    recipe = _merged(layers, name)
    if recipe.train.tokens is None:
        return recipe
    source, given = next(
        (source, each) for source, layer in layers[::-1] if {"steps", "tokens"} & {*(each := layer.get("train") or {})}
    )
    if given.get("tokens") is not None:
        require("steps" not in given, f"{source} has both train.steps and train.tokens; keep one")
        given["steps"] = recipe.with_tokens_as_steps().steps
    return _merged([*layers, (source, {"train": {"tokens": None}})], name)  # again, for values that refer to the steps


def _not_given(settings: dict[str, Any], layers: list[Layer], more: Sequence[str] = ()) -> dict[str, Any]:
    keys = {key for key in chain(more, *(flat(layer) for _, layer in layers)) if "." in key}
    # A section that one layer sets to null and a later one fills has only the keys of that one.
    given = tuple(f"{key}." for key in keys if key in settings or key not in ("model.yarn", "model.llama3_rope"))
    return {key: deepcopy(value) for key, value in settings.items() if not f"{key}.".startswith(given)}


def load_recipe(name: str | Path, overrides: Sequence[str] = (), run_code: bool = True) -> Recipe:
    """From a bundled name, a YAML file or a run folder, and `key=value` overrides. Its paths are absolute.

    It runs the files that `model.parts` names, to check their options, unless `run_code` is false.
    """
    require(not isinstance(overrides, str), "overrides are a list of key=value texts")
    run = Path(name).expanduser().absolute() if is_run(str(name)) else None
    require(run is None or (run / "recipe.yaml").is_file(), f"{run} never started, so it has no recipe yet")
    path = run / "recipe.yaml" if run else find_file(str(name))
    files, typed = list(_layers(path)), [(text, _override(text)) for text in overrides]
    typed_before = files[-1][1].pop(TYPED, None) or []
    given = {key: value for _, layer in files + typed for key, value in flat(layer).items()}
    if unset := [f"{key}=..." for key, value in given.items() if value == "???"]:
        raise InputError(f"the recipe {name} needs {' '.join(unset)}")
    recipe = _with_length_in_steps(files + typed, path.stem)
    own_files = [layer for layer in files if Path(layer[0]).parent != BUNDLED]
    untyped = _not_given(recipe.settings(), typed, typed_before)
    # YaRN is the point of a bundled recipe that has it, and so does not yield to the parent's architecture.
    unstated = _not_given(untyped, own_files, [key for key in given if key.startswith("model.yarn.")])

    recorded = flat(files[-1][1]) if run else {}
    lr_of_method = recorded.get(f"adapt.method_lr.{recorded.get('adapt.method')}")
    if "optim.lr" in unstated or ("optim.lr" in untyped and lr_of_method and lr_of_method == recorded["optim.lr"]):
        recipe.optim.lr = recipe.adapt.method_lr.get(str(recipe.adapt.method), recipe.optim.lr)
    for role, part in recipe.model.parts.items():
        is_recorded = run is not None and f"model.parts.{role}.file" in untyped
        part.file = (
            str(run / "code" / stored_name(part)) if run and is_recorded else part.file and absolute_path(part.file)
        )
    if run is not None:
        is_itself = "run.dir" in untyped or Path(recipe.run.dir or "").expanduser().resolve() == run.resolve()
        _find_moved(recipe, str(recorded["run.dir"]), run)
        if is_itself:
            _as_it_was(recipe, run, keeps_pause="train.stop_at" not in untyped)
            untyped = {}  # its recipe is that of its latest start, which may not have saved
        elif recipe.train.init_with == "progress" and "train.data_offset" in untyped:
            recipe.train.data_offset = None  # which followed from that run's parent
    recipe.run.name = recipe.run.name or path.stem
    recipe.run.dir = str(Path(recipe.run.dir or Path("runs", recipe.run.name)).expanduser().absolute())
    _locate(recipe, absolute_path)
    recipe.model.check()
    if run_code:
        load_parts(recipe.model)
    settings = recipe.settings()
    as_given = ({key: deepcopy(settings.get(key)) for key in keys} for keys in (untyped, unstated))
    # A run's own recipe has all its parts, and so drops any other of its parent's.
    nulls = [role for role in ROLES if given.get(f"model.parts.{role}", "") is None or (run and is_itself)]
    recipe.provenance = Provenance(
        next(as_given), next(as_given), [each for each in nulls if each not in recipe.model.parts]
    )
    recipe.check()
    return recipe


def _find_moved(recipe: Recipe, old_place: str, run: Path) -> None:
    """Points a run's recipe at the data and the parent that have moved together with it."""
    _locate(recipe, moved_with(old_place, str(run)))
    if (source := recipe.train.init_from) and os.path.isabs(source) and not os.path.exists(source):
        recipe.train.init_from = os.path.normpath(run / os.path.relpath(source, old_place))


def _as_it_was(recipe: Recipe, run: Path, keeps_pause: bool) -> None:
    """Points a run's own recipe at where the run is now, and past a pause that it has reached."""
    recipe.run.dir = str(run)
    saved = (int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-" + "[0-9]" * 8))
    if not keeps_pause and max(saved, default=0) >= (recipe.train.stop_at or 0):
        recipe.train.stop_at = None


def resolved_yaml(recipe: Recipe, with_typed: bool = False) -> str:
    """One file that loads as this recipe from any folder. A Slurm job's also says which keys were typed."""
    tree = recipe.tree()
    if recipe.train.init_from:  # only the user's own keys stand against that model's
        tree["model"] = recipe.stated_model()
    if with_typed:
        tree[TYPED] = [key for key in flat(recipe.sections()) if recipe.is_typed(key)]
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
