"""From a sweep file to its runs: the product of its recipes, sizes, rungs, grid and seeds."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ...analysis.experiments.sweep_index import RUNGS, Entry
from ...data.pairs.pairs import ENCODING
from ...errors import InputError
from ...model.config import ModelConfig
from ...model.cost import flops_per_token
from ...redaction import redact_settings
from ...settings import checked, one_of, require
from ...train.datasets import dataset_of
from ...train.dotted_keys import flat, is_code_file
from ...train.history import own_checkpoint
from ...train.tasks import architecture_from_parent
from ...yaml_files import read_yaml
from ..config import Recipe
from ..recipe import BUNDLED, beside, find_file, is_stored, load_recipe
from .ladder import SIZES, rung_settings

MOST_RUNS = 1000
#: Dotted recipe keys and their values.
Settings = dict[str, Any]


@dataclass
class SweepFile:
    """docs/experiments.md describes each key."""

    recipes: list[str] = field(default_factory=list)
    set: Settings = field(default_factory=dict)
    variants: dict[str, Settings] = field(default_factory=dict)
    flops: dict[str, list[str]] = field(default_factory=dict)
    rungs: list[str] = field(default_factory=list)
    set_for: dict[str, Settings] = field(default_factory=dict)
    grid: dict[str, list[Any]] = field(default_factory=dict)
    seeds: list[str] = field(default_factory=list)


class Shards(NamedTuple):
    vocab_size: int
    training: dict[str, str]
    held_out: str


@dataclass
class PlannedRun:
    entry: Entry
    recipe: Recipe
    #: What `ncp train` takes to make this run.
    arguments: list[str]
    #: The keys that were typed on the sweep's command line.
    typed: Collection[str] = ()


def read_sweep(path: Path) -> SweepFile:
    def dotted(settings: Settings) -> Settings:
        """Takes sections, as a recipe has them, as well as dotted keys."""
        return {key: beside(path, each) if is_code_file(key) else each for key, each in flat(settings).items()}

    def listed(values: Any, key: str) -> list[Any]:
        values = values if isinstance(values, list) else [values]
        require(values, f"{key} takes one value or a list of them")
        require(len(set(map(str, values))) == len(values), f"{key} names a value twice")
        return [beside(path, each) if is_code_file(key) else each for each in values]

    try:
        content = read_yaml(path)
        for key, value in content.items():
            if key in ("recipes", "rungs", "seeds"):
                content[key] = listed(value, key)
            elif key in ("set", "variants", "set_for", "grid", "flops"):
                require(isinstance(value, dict | None), f"{key} must hold keys and values, not {value!r}")
                content[key] = value or {}
        for key in content.keys() & {"grid", "flops"}:
            content[key] = {name: listed(each, name) for name, each in flat(content[key]).items()}
        for key in content.keys() & {"variants", "set_for"}:
            content[key] = {name: each or {} for name, each in content[key].items()}
        sweep = checked(SweepFile, content, "")
        sweep.set, sweep.recipes = dotted(sweep.set), [str(find_file(name, path.parent)) for name in sweep.recipes]
        sweep.variants, sweep.set_for = (
            {name: dotted(each) for name, each in group.items()} for group in (sweep.variants, sweep.set_for)
        )
        sweep.rungs = list(RUNGS) if sweep.rungs == ["all"] else sweep.rungs
        _check(sweep)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return sweep


def _check(sweep: SweepFile) -> None:
    for rung in sweep.rungs:
        one_of("a rung", rung, *RUNGS)
    for pattern in sweep.set_for:
        require(any(fnmatchcase(rung, pattern) for rung in sweep.rungs), f"set_for: {pattern} matches no rung")
    for budget, sizes in sweep.flops.items():
        require(
            re.fullmatch(r"\d+\.?\d*([eE]\+?\d\d?)?", budget) and float(budget) > 0,
            f"flops: {budget} is not a number of FLOPs, such as 1e18",
        )
        for size in sizes:
            require(str(size) in sweep.variants, f"flops: {budget} names {size}, which is not among the variants")
    for settings in sweep.set, sweep.grid, *sweep.variants.values(), *sweep.set_for.values():
        for key in settings:
            require(not key.startswith("run."), f"{key} is the sweep's to set; list seeds under `seeds`")
    for settings in sweep.set_for.values():
        for key in settings:
            require(key not in sweep.grid, f"{key} is in both grid and set_for")


def _quoted(text: str) -> str:
    """Quote text for YAML, whose single quotes would turn a line break into a space."""
    return json.dumps(text, ensure_ascii=False) if "\n" in text else "'" + text.replace("'", "''") + "'"


def _text(value: Any) -> str:
    """A value as an override spells it."""
    if isinstance(value, list):
        return f"[{', '.join(_text(each) if isinstance(each, list) else _quoted(str(each)) for each in value)}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _overrides(settings: Settings) -> list[str]:
    return [f"{key}={_text(value)}" for key, value in settings.items()]


def _folder_name(words: list[str]) -> str:
    return re.sub(r"[^\w.+-]+", "-", "_".join(filter(None, words)))


def _in_turn(*layers: Settings) -> Settings:
    """A key that is set again moves to the end, as the later of train.steps and train.tokens counts."""
    merged: Settings = {}
    for layer in layers:
        merged = {key: value for key, value in merged.items() if key not in layer} | layer
    return merged


def _budget_settings(recipe: Recipe, budget: float) -> Settings:
    """Spends the budget, with the warm-up and the validations at the same shares of the run as in the recipe."""
    steps = round(budget / (flops_per_token(recipe.model, recipe.data.seq_len).total * recipe.tokens_a_step))
    require(steps >= 1, f"{budget:g} FLOPs pay for less than one step")
    scale, every = steps / recipe.train.steps, recipe.log.validate_every
    return {
        "train.steps": steps,
        "optim.schedule_steps": None,
        "optim.warmup_steps": round(recipe.optim.warmup_steps * scale),
        "log.validate_every": every and math.ceil(every * scale),
    }


class Planner:
    """`overrides` come from the command line. They change the recipe before rungs are derived from it.

    Without `trust_code`, no file is run that a run folder names.
    """

    def __init__(
        self,
        name: str,
        overrides: Sequence[str] = (),
        recipe: str | None = None,
        vocab_size_of: Callable[[Recipe], int] | None = None,
        trust_code: bool = True,
    ) -> None:
        self.vocab_size_of = vocab_size_of or (lambda recipe: self.shards(recipe).vocab_size)
        path = find_file(name, bundled=BUNDLED / "sweeps", kind="sweep")
        sweep = read_sweep(path)
        self._trust_code, self._is_stored = trust_code, is_stored(path)
        if recipe is not None:  # what the file sets for single rungs was tuned for its own recipe
            sweep = replace(sweep, recipes=[str(find_file(recipe))], set_for={})
        require(sweep.recipes, f"{path} names no recipes; add `recipes: NAME`, or give --recipe")
        for text in overrides:
            require(text.find("=") > 0, f"an override is written key=value, not {text!r}")
        self.given = dict(text.split("=", 1) for text in overrides)
        name = self.given.pop("run.name", path.stem + (f"-{Path(recipe).stem}" if recipe else ""))
        self.folder = Path(self.given.pop("run.dir", "") or Path("runs", name)).expanduser().absolute()
        self.seeds = [self.given.pop("run.seed")] if "run.seed" in self.given else sweep.seeds or ["0"]
        require(
            not (sweep.flops and self.given.keys() & {"train.steps", "train.tokens"}),
            f"in {path}, each budget under `flops` decides train.steps",
        )
        self.sweep = replace(sweep, grid={k: [self.given[k]] if k in self.given else v for k, v in sweep.grid.items()})
        self._shards: dict[str, Shards] = {}
        self._recipes: dict[tuple[str, ...], Recipe] = {}

    def shards(self, recipe: Recipe) -> Shards:
        """Opens each recipe's shards once, which also finds bad ones before any job starts."""
        own = own_checkpoint(recipe) if recipe.data.pairs or recipe.train.init_from else None
        # A run that has saved keeps the encoding and the held-out set that it began with.
        start = recipe.train.init_from, own and (own.manifest.data.get(ENCODING), own.manifest.held_out)
        key = repr((recipe.data, recipe.model.vocab_size, start, recipe.data.mask_documents and recipe.model.chunk))
        if key not in self._shards:
            corpus = dataset_of(replace(recipe, run=replace(recipe.run, seed=0)))
            self._shards[key] = Shards(corpus.vocab_size, corpus.identity(), corpus.held_out_identity())
        return self._shards[key]

    def architecture(self, recipe: Recipe) -> ModelConfig:
        if architecture := architecture_from_parent(recipe):
            return architecture
        return replace(recipe.model, vocab_size=recipe.model.vocab_size or self.vocab_size_of(recipe))

    def _load(self, source: str, overrides: Sequence[str]) -> Recipe:
        if self._is_stored and not self._trust_code:  # A sweep file's keys become overrides, which are trusted.
            recipe = load_recipe(source, overrides, run_code=False)
            require(
                not (recipe.model.parts or recipe.train.trust_code),
                "this sweep file is in a run folder, and it runs code. If you trust it, pass --trust-code",
            )
        return load_recipe(source, overrides, trust_code=self._trust_code)

    def _sized(self, source: str, settings: Settings) -> Recipe:
        """The recipe with its architecture settled."""
        key = source, *_overrides(settings)
        if key not in self._recipes:
            self._recipes[key] = recipe = self._load(source, key[1:])
            recipe.model = self.architecture(recipe)
        return self._recipes[key]

    def _settings(self, source: str, variant: str, rung: str, point: Settings, budget: str) -> Settings:
        sweep = self.sweep
        settings = _in_turn(sweep.set, sweep.variants.get(variant, {}), self.given, point)
        if rung:
            derived = rung_settings(rung, self._sized(source, settings))
            fixed = [key for key in point if key in derived and key not in SIZES]
            require(not fixed, f"the rung {rung} sets {', '.join(fixed)} itself, which the grid therefore cannot vary")
            settings |= derived
            for pattern, tuned in sweep.set_for.items():
                if fnmatchcase(rung, pattern):
                    settings = _in_turn(settings, {key: value for key, value in tuned.items() if key not in self.given})
        if not budget:
            return settings
        return settings | {"train.tokens": None} | _budget_settings(self._sized(source, settings), float(budget))

    def _groups(self) -> Iterator[tuple[Entry, str, Settings]]:
        sweep = self.sweep
        sizes = [(budget, str(variant)) for budget, variants in sweep.flops.items() for variant in variants]
        axes = sweep.recipes, sizes or [("", name) for name in sweep.variants or [""]], sweep.rungs or [""]
        factors: list[Sequence[Any]] = [*axes, *sweep.grid.values(), self.seeds]
        count = math.prod(map(len, factors))
        require(count <= MOST_RUNS, f"the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}")
        for source, (budget, variant), rung, *values in product(*axes, *sweep.grid.values()):
            point = dict(zip(sweep.grid, values, strict=True))
            stem = Path(source).stem if len(sweep.recipes) > 1 or not (rung or variant) else ""
            kind = [stem, rung, *_overrides(redact_settings(point))]
            group = "_".join(filter(None, [*kind, variant, budget]))
            folder = _folder_name([group])
            # Release 0.2.0 left an address's secrets in the name, and a sweep that it began keeps its folders.
            older = _folder_name([stem, rung, *_overrides(point), variant, budget])
            if older != folder and any(self.folder.glob(f"{older}_seed*")):
                folder = older
            family = ("_".join(filter(None, kind)) or Path(source).stem) if budget else None
            entry = Entry(folder, group, rung or None, float(budget) if budget else None, family)
            yield entry, source, self._settings(source, variant, rung, point, budget)

    def runs(self) -> list[PlannedRun]:
        """All of the first seed come first, so that a sweep cut short still has one of each."""
        planned: dict[str, PlannedRun] = {}
        for seed, (entry, source, settings) in product(self.seeds, list(self._groups())):
            name = f"{entry.folder}_seed{seed}"
            require(name.lower() not in planned, f"two runs would share the folder {name}; give them distinct names")
            require(len(name.encode()) <= 200, f"{name} is too long for a folder; name such settings under `variants`")
            overrides = _overrides(settings | {"run.seed": seed, "run.name": name, "run.dir": self.folder / name})
            recipe = self._load(source, overrides)
            planned[name.lower()] = PlannedRun(replace(entry, folder=name), recipe, [source, *overrides], self.given)
        return list(planned.values())
