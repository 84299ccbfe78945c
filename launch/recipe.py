"""From a YAML file, what it extends, and dotted overrides, to one checked recipe."""

import os
from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from ..data.config import Locate, absolute_path, moved_with, path_or_name
from ..errors import InputError
from ..model.config import ROLES
from ..model.user_code import STORED_FILES, load_parts, stored_name
from ..redaction import has_unclear_password
from ..settings import at_most, require, suggestion, take_assignments
from ..train.dotted_keys import flat
from ..train.recipe import Provenance
from ..yaml_files import MOST_DEPTH, read_yaml
from .config import MOST_TOKENS, Layer, Origin, Recipe
from .schema import REQUIRED, Tree, converted, merge, parse_override, types_of, with_references_resolved

BUNDLED = Path(__file__).parents[1] / "configs"
#: The most files that a recipe may extend, directly or not.
MOST_FILES = 100
#: In the recipe of a Slurm job: the keys that were typed when it was submitted.
TYPED = "typed"
SWEEP_KEYS = ("recipes", "set", "variants", "flops", "rungs", "set_for", "grid", "seeds")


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


def is_sweep(name: str) -> bool:
    """Return True if the name is that of a sweep. A recipe of the same name goes first."""
    if (path := Path(name).expanduser()).is_file():
        return bool(read_yaml(path).keys() & set(SWEEP_KEYS))
    return name in bundled_names(BUNDLED / "sweeps") and name not in bundled_names()


def is_stored(path: Path) -> bool:
    """Return True if the file is in a run folder, a checkpoint or an export, any of which may be someone else's."""
    places = {path.absolute(), path.resolve()}
    is_in_run = any(os.path.isfile(folder / "run.json") for place in places for folder in place.parents)
    return is_in_run or any(any(place.parent.glob(STORED_FILES)) for place in places)


def _layers(path: Path, children: tuple[Path, ...] = (), stored: bool = False) -> Iterator[tuple[Layer, bool]]:
    """Yield the files that this one extends, and then itself, each with whether a stored file has led to it."""
    require(path.resolve() not in children, f"{path} extends itself")
    require(len(children) < MOST_DEPTH, f"{path} ends a chain of over {MOST_DEPTH} files that extend each other")
    stored = stored or (path.parent != BUNDLED and is_stored(path))
    try:
        content = read_yaml(path)
    except PermissionError:
        hint = " (a run's recipe that holds a password or token is readable only by its owner)" if stored else ""
        raise InputError(f"you have no permission to read {path}{hint}") from None
    parents = content.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        yield from _layers(find_file(str(parent), path.parent), (*children, path.resolve()), stored)
    parts = model.get("parts") if isinstance(model := content.get("model"), dict) else None
    for part in parts.values() if isinstance(parts, dict) else ():
        if isinstance(part, dict) and "file" in part:
            part["file"] = beside(path, part["file"])
    yield (str(path), content), stored


def beside(path: Path, file: Any) -> Any:
    """Code that a file names lies beside that file."""
    is_path = isinstance(file, str) and file != REQUIRED
    return str((path.parent / Path(file).expanduser()).absolute()) if is_path else file


def _merged(layers: list[Layer], name: str) -> Recipe:
    tree, source = Recipe().tree(), name
    tree["run"]["name"] = name
    try:
        for source, layer in layers:  # noqa: B007 (an error names the source)
            merge(tree, layer)
        source = name
        recipe: Recipe = converted(with_references_resolved(tree), Recipe, "")
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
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
        at_most("train", recipe.train, MOST_TOKENS, "tokens")
        given["steps"] = recipe.with_tokens_as_steps().steps
    return _merged([*layers, (source, {"train": {"tokens": None}})], name)  # again, for values that refer to the steps


def _not_given(settings: dict[str, Any], layers: list[Layer], more: Sequence[str] = ()) -> dict[str, Any]:
    keys = {key for key in chain(more, *(flat(layer) for _, layer in layers)) if "." in key}
    # A section that one layer sets to null and a later one fills has only the keys of that one.
    given = tuple(f"{key}." for key in keys if key in settings or key not in ("model.yarn", "model.llama3_rope"))
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(given)}


def load_recipe(
    name: str | Path, overrides: Sequence[str] = (), run_code: bool = True, trust_code: bool | None = None
) -> Recipe:
    """Load a bundled name, a YAML file or a run folder, with `key=value` overrides. The recipe's paths are absolute.

    It runs the files that `model.parts` names, to check their options, unless `run_code` is false. Without
    `trust_code`, which defaults to `run_code`, it refuses to run a file that a run folder names, and it ignores a
    run folder's `train.trust_code`. Commands that do not train pass their --trust-code here.
    """
    trust_code = run_code if trust_code is None else trust_code
    origin = _read(name, overrides, trust_code)
    recipe = _derived(origin)
    recipe.model.check()
    if run_code:
        for role, part in recipe.model.parts.items():
            is_theirs = f"model.parts.{role}.file" in origin.untrusted or Path(part.file).match(STORED_FILES)
            require(
                trust_code or not is_theirs,
                f"{name} needs to run {part.file}, which comes from a run folder. If you trust it, pass --trust-code",
            )
        load_parts(recipe.model)  # This fills in the digests, and converts the options.
        recipe.provenance = _with_values_of(recipe, recipe.provenance)
    recipe.check()
    _hand_over(recipe, origin)
    return recipe


def _read(name: str | Path, overrides: Sequence[str], trust_code: bool) -> Origin:
    require(not isinstance(overrides, str), "overrides are a list of key=value texts")
    run = Path(name).expanduser().absolute() if is_run(str(name)) else None
    require(run is None or (run / "recipe.yaml").is_file(), f"{run} never started, so it has no recipe yet")
    path = run / "recipe.yaml" if run else find_file(str(name))
    files = list(islice(_layers(path), MOST_FILES + 1))
    require(len(files) <= MOST_FILES, f"{path} extends over {MOST_FILES} files")
    typed = [(text, parse_override(text)) for text in overrides]
    typed_before = converted(files[-1][0][1].pop(TYPED, None), list[str], TYPED)
    layers = [*files, *((layer, False) for layer in typed)]
    given = {key: (value, stored) for (_, layer), stored in layers for key, value in flat(layer).items()}
    if unset := [f"{key}=..." for key, (value, _) in given.items() if value == REQUIRED]:
        raise InputError(f"the recipe {name} needs {' '.join(unset)}")
    for key, (value, stored) in given.items():
        require(
            stored or not has_unclear_password(value),
            f'{key} has an address with an "@" after a "/", which may end a password. '
            'Write "/" in a password as %2F, and "@" in a path as %40',
        )
    untrusted = frozenset(key for key, (_, stored) in given.items() if stored and not trust_code)
    return Origin(path, run, [layer for layer, _ in files], typed, typed_before, untrusted)


def _derived(origin: Origin) -> Recipe:
    """Merge the layers, and fill in all that follows from them: the steps, the learning rate, and the paths."""
    path, run, files, typed = origin.path, origin.run, deepcopy(origin.files), deepcopy(origin.overrides)
    given = {key: value for _, layer in files + typed for key, value in flat(layer).items()}
    recipe = _with_length_in_steps(files + typed, path.stem)
    recipe.train.trust_code &= "train.trust_code" not in origin.untrusted
    own_files = [layer for layer in files if Path(layer[0]).parent != BUNDLED]
    untyped = _not_given(recipe.settings(), typed, origin.typed_before)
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
        _find_moved(recipe, str(recorded.get("run.dir") or run), run)
        if is_itself:
            _as_it_was(recipe, run, keeps_pause="train.stop_at" not in untyped)
            untyped = {}  # its recipe is that of its latest start, which may not have saved
        elif recipe.train.init_with == "progress" and "train.data_offset" in untyped:
            recipe.train.data_offset = None  # which followed from that run's parent
    recipe.run.name = recipe.run.name or path.stem
    recipe.run.dir = str(Path(recipe.run.dir or Path("runs", recipe.run.name)).expanduser().absolute())
    _locate(recipe, absolute_path)
    # A run's own recipe has all its parts, and so drops any other of its parent's.
    nulls = [role for role in ROLES if given.get(f"model.parts.{role}", "") is None or (run and is_itself)]
    dropped = [role for role in nulls if role not in recipe.model.parts]
    recipe.provenance = _with_values_of(recipe, Provenance(untyped, unstated, dropped))
    return recipe


def _with_values_of(recipe: Recipe, provenance: Provenance) -> Provenance:
    """Return a provenance with the same keys, and the values that they have in the recipe now."""
    settings = recipe.settings()
    untyped, unstated = ({key: settings.get(key) for key in keys} for keys in (provenance.untyped, provenance.unstated))
    return replace(provenance, untyped=untyped, unstated=unstated)


def _hand_over(recipe: Recipe, origin: Origin) -> None:
    """Record the recipe's values, so that whatever differs from now on is known to be the caller's change."""
    recipe.origin = replace(origin, loaded=recipe.tree())
    for name in recipe.origin.loaded:
        take_assignments(getattr(recipe, name))


def _changes(old: Tree, new: Tree) -> Tree:
    """Return the layer that turns one tree into the other."""
    layer: Tree = dict.fromkeys(old.keys() - new.keys())
    for name, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(name), dict):
            layer |= {name: inner} if (inner := _changes(old[name], value)) else {}
        elif name not in old or old[name] != value:
            layer[name] = value
    return layer


def apply_python_changes(recipe: Recipe) -> None:
    """Treat the keys that Python has set since `load_recipe` as overrides, and update what follows from them."""
    if (origin := recipe.origin) is None:
        return
    tree = recipe.tree()
    layer = _changes(origin.loaded, tree)
    for name, section in tree.items():
        for key in take_assignments(copy(getattr(recipe, name))) & section.keys():
            layer.setdefault(name, {})[key] = section[key]
    if not layer:
        return
    if recipe.train.tokens is not None:
        layer["train"] = {key: value for key, value in layer["train"].items() if key != "steps"}
    changed = replace(origin, overrides=[*origin.overrides, ("the recipe as Python changed it", layer)])
    # Only the difference is applied, since the working folder may have changed and the parts are loaded already.
    before, after = _derived(origin), _derived(changed)
    update = _changes(before.tree(), after.tree())
    update.get("model", {}).pop("parts", None)
    merge(tree, update)
    for role, edits in layer.get("model", {}).get("parts", {}).items():
        if edits and edits.keys() & {"file", "class_name"} and "digest" not in edits:
            # The digest and the options' defaults were filled in from the code that the part named before.
            tree["model"]["parts"][role] = asdict(after.model.parts[role])
    tree["train"] |= {"steps": after.train.steps, "tokens": None}
    for name in update.keys() | layer.keys():  # A copy of the recipe may share the sections, so replace them.
        setattr(recipe, name, converted(tree[name], types_of(Recipe)[name], name))
    recipe.provenance = _with_values_of(recipe, after.provenance)
    _hand_over(recipe, changed)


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
    if recipe.adapt.method and not recipe.is_stated("optim.lr"):  # The default follows the base's size.
        del tree["optim"]["lr"]
    if with_typed:
        tree[TYPED] = [key for key in flat(recipe.sections()) if recipe.is_typed(key)]
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
