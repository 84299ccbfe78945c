"""What finished and running runs have recorded, grouped so that each group differs in its seed alone."""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...data.shards.manifest import digest
from ...data.tokenize.tokenizer_files import load_tokenizer
from ...errors import InputError
from ...model.storage.checkpoint import Checkpoint, checkpoints_in
from ...model.storage.manifest import History
from ...redaction import redact
from ...settings import require, suggestion
from ...train.dotted_keys import differences as changed_values
from ...train.dotted_keys import flat, is_code_file
from ...train.folder import RunFolder
from ...train.recipe import TrainRecipe
from ...yaml_files import read_yaml
from .metrics import MEASUREMENTS, Columns, read_measurements, read_training
from .sweep_index import SPEEDRUN_STAGES, Entry, read_index

Value = TypeVar("Value")
LOSS = "val/ntp"
#: What a run spends, and how each is named for people.
COSTS = {"token": "tokens", "flop": "FLOPs", "time": "training seconds"}
_NAMING = ("run.name", "run.dir", "run.seed")
#: These may change a run's speed, but not what it computes.
_INCIDENTAL = (
    *("launch.", "log.", "eval.", "checkpoint.", "train.stop_at", "train.timeout_minutes", "train.micro_batch_size"),
    "train.context_parallel",
    *("train.kernels", "train.compile", "train.recompute", "train.shard_size", "train.reshard", "train.trust_code"),
)
_DATA_PLACES = (
    *("data.paths", "data.sources", "data.mix", "data.pairs", "data.tokenizer"),
    *("data.held_out.paths", "data.held_out.sources", "data.held_out.mix"),
)
_SHELL_TEXT = ("launch.setup", "launch.options", "launch.srun_options", "launch.wrapper")


def _read_sections(folder: RunFolder) -> dict[str, Any]:
    try:
        stored = read_yaml(folder.recipe, typed=True)
    except (OSError, InputError) as error:
        # A recipe that holds a secret is private. A checkpoint has the same settings without the secret.
        if isinstance(error, PermissionError) and (saved := checkpoints_in(folder.checkpoints)):
            return Checkpoint(saved[max(saved)]).manifest.recipe
        raise InputError(f"cannot read {folder.recipe}: {error}") from None
    require("data" in stored, f"{folder.recipe} is not a recipe")
    return stored


def read_recipe(folder: RunFolder) -> dict[str, Any]:
    """By dotted keys. Options added since the run have their defaults."""
    return TrainRecipe().settings() | flat(_read_sections(folder))


def essentials(recipe: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in recipe.items()
        if not key.startswith((*_NAMING, *_INCIDENTAL)) and not is_code_file(key)
    }


def shown(key: str, value: Any) -> Any:
    """Return a setting as it may be passed on: shell text and addresses can hold secrets."""
    if isinstance(value, list):
        return [shown(key, each) for each in value]
    return "(not shown)" if key in _SHELL_TEXT and isinstance(value, str) else redact(value)


class Run:
    def __init__(self, path: Path, entry: Entry | None = None) -> None:
        folder = RunFolder(path)
        self.path, self.entry, self.about = path, entry, folder.about()
        require("held_out" in self.about, f"{path} is neither a sweep's folder nor that of a run that has started")
        self.recipe = read_recipe(folder)
        self._measurements, self.last_row, self._row_count = read_measurements(folder.metrics)
        self.name, self.seed = redact(str(self.recipe["run.name"])), self.recipe["run.seed"]
        if history := self.about.get("history"):
            self.history = History.read(**history)
        else:
            from ...train.history import first_format_history  # Imported here, because PyTorch takes over 300 MB.

            self.history = first_format_history(_read_sections(folder), path, self.about["flops_per_token"])

    @cached_property
    def _training(self) -> Columns:
        return read_training(RunFolder(self.path).metrics, self._row_count)

    def _columns(self, key: str) -> Columns:
        return self._measurements if key.startswith(MEASUREMENTS) else self._training

    def keys(self, prefix: str) -> list[str]:
        return self._columns(prefix).keys(prefix)

    def values(self, key: str) -> np.ndarray:
        """Return the key's values in order, with NaN where one was not finite."""
        return self._columns(key).values(key)

    def steps(self, key: str) -> np.ndarray:
        return self._columns(key).progress("step", key).astype(int)

    def flops_per_token(self) -> float:
        """Return the mean up to the last row. Under document masks it depends on the text."""
        return self.last_row.get("flops_per_token", self.about["flops_per_token"])

    def spent(self, cost: str, key: str = LOSS) -> np.ndarray:
        """Return all that the weights had cost at each of the key's values, with what they inherited."""
        columns, inherited = self._columns(key), self.history.inherited
        if cost == "time":
            return inherited.seconds + columns.progress("seconds", key)
        tokens = columns.progress("tokens", key)
        if cost == "token":
            return inherited.tokens + tokens
        flops_per_token = np.nan_to_num(columns.progress("flops_per_token", key), nan=self.about["flops_per_token"])
        return inherited.flops + tokens * flops_per_token

    def unlike(self, other: "Run", cost: str) -> str | None:
        """Why this cost does not compare between the two."""
        ours, theirs = self.history.inherited, other.history.inherited
        if (ours.since_digest or ours.since) != (theirs.since_digest or theirs.since):
            return f"it is not known what {ours.since or theirs.since} cost to train"
        if cost == "time" and self.history.hardware != other.history.hardware:
            kinds = (" and ".join(each.history.hardware) or "hardware that is not on record" for each in (self, other))
            return "it ran on {}, and the baseline on {}".format(*kinds)
        return None

    def latest(self, prefix: str) -> dict[str, float]:
        """Return the last value of each key under this prefix, by the rest of its name."""
        return {key.removeprefix(prefix): float(self.values(key)[-1]) for key in self.keys(prefix)}

    @cached_property
    def state(self) -> str:
        losses = self.values(LOSS)
        if self.about.get("failure") or (len(losses) and not math.isfinite(losses[-1])):
            return "diverged"
        # A drafter, or a run that holds nothing out, has no held-out next-token loss to wait for.
        step = self.steps(LOSS)[-1] if len(losses) else 0 if self.has_held_out_loss else self.last_row.get("step", 0)
        return "finished" if step >= self.recipe["train.steps"] else "unfinished"

    @property
    def has_held_out_loss(self) -> bool:
        return bool(self.recipe["data.held_out.windows"]) and self.recipe["draft.layers"] is None

    @property
    def final_loss(self) -> float | None:
        return float(losses[-1]) if self.state == "finished" and len(losses := self.values(LOSS)) else None

    def read_tokenizer(self, read: Callable[[str], Value]) -> Value | None:
        """Call `read` with the tokenizer's file or name. If a running job prunes that file, use the next checkpoint."""
        while saved := checkpoints_in(RunFolder(self.path).checkpoints):
            try:
                name = Checkpoint(saved[max(saved)]).tokenizer
                return read(name) if name else None
            except (InputError, OSError):
                if os.path.lexists(saved[max(saved)]):
                    raise
        return read(name) if (name := self.recipe["data.tokenizer"]) else None

    @cached_property
    def tokenizer_content(self) -> str | bytes | None:
        """Return the bytes of the tokenizer's file, or its name if it is not a local file."""

        def content(name: str) -> str | bytes:
            return (
                Path(name).read_bytes()
                if Path(name).parent.parent.name == "checkpoints" or Path(name).is_file()
                else name
            )

        return self.read_tokenizer(content)


@dataclass
class Group:
    name: str
    runs: list[Run] = field(default_factory=list)

    @property
    def entry(self) -> Entry:
        return self.runs[0].entry or Entry("", self.name)

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.state == "finished"]


def keys_of(groups: Sequence[Group], prefix: str) -> list[str]:
    """Return the keys under this prefix that any of the runs has logged."""
    return list(dict.fromkeys(key for group in groups for run in group.runs for key in run.keys(prefix)))


def _runs_in(path: Path) -> list[Run]:
    require(path.is_dir(), f"there is no run or sweep folder at {path}")
    path = main if read_index(main := path / SPEEDRUN_STAGES[-1]) and not read_index(path) else path
    if entries := read_index(path):
        started = [each for each in entries if "held_out" in RunFolder(path / each.folder).about()]
        require(started, f"no run of the sweep in {path} has started")
        return [Run(path / each.folder, each) for each in started]
    return [Run(path, next((each for each in read_index(path.parent) if each.folder == path.name), None))]


def _is_another_seed(run: Run, group: Group) -> bool:
    first = group.runs[0]
    same_label = not (run.entry and first.entry) or run.entry.group == first.entry.group
    is_new = all(run.seed != each.seed for each in group.runs)
    one, other = ([change for change in each.history.changes if essentials({change.key: 0})] for each in (run, first))
    return same_label and is_new and one == other and not essentials(_differing(first, run))


def _differing(base: Run, run: Run) -> dict[str, tuple[Any, Any]]:
    """Data and parents are known by their content, as one path may have held two, and either may have moved."""
    found = changed_values(base.recipe, run.recipe)
    data = [each.about.get("data") and digest([each.about["data"], each.about["held_out"]]) for each in (base, run)]
    parents = [each.history.parent for each in (base, run)]
    for name, section, places, (theirs, own) in (
        ("digest of the training data", "data.", _DATA_PLACES, data),
        ("digest of the parent", "train.init_from", "train.init_from", parents),
    ):
        if theirs and theirs == own:
            found = {key: pair for key, pair in found.items() if not key.startswith(places)}
        elif theirs and own and not any(key.startswith(section) for key in found):
            found[name] = theirs[:12], own[:12]
    return found


def load_groups(paths: Sequence[str | Path], split_lone: bool = False) -> list[Group]:
    """In the order given. A sweep's folder stands for all of its runs that have started.

    With `split_lone`, runs that would all fall in one group get one each, so that there is something to compare.
    """
    runs = {run.path: run for path in paths for run in _runs_in(Path(path).expanduser().resolve())}
    groups: list[Group] = []
    for run in runs.values():
        if (group := next((each for each in groups if _is_another_seed(run, each)), None)) is None:
            groups.append(group := Group(run.entry.group if run.entry else run.name))
        group.runs.append(run)
    if split_lone and len(groups) == 1:
        groups = [Group(run.name, [run]) for run in runs.values()]
    _tell_apart(groups, lambda group: group.runs[0].path)
    _tell_apart(list(runs.values()), lambda run: run.path)
    return groups


def _tell_apart(named: Sequence[Any], path_of: Callable[[Any], Path]) -> None:
    """Those that share a name take as much of the end of their folder's path as it needs."""
    for depth in range(1, max(len(path_of(each).parts) for each in named) + 1):
        uses = Counter(each.name for each in named)
        for each in named:
            each.name = str(Path(*path_of(each).parts[-depth:])) if uses[each.name] > 1 else each.name


def choose(names: Sequence[str], wanted: str | None) -> str:
    """The baseline's name: the first, unless another is wanted."""
    if wanted is not None:
        require(wanted in names, f"there is no {wanted} to be the baseline{suggestion(wanted, names)}")
    return wanted or names[0]


def require_comparable(runs: Sequence[Run]) -> None:
    """Losses mean the same only on the same windows, in ids that mean the same."""
    by_content: dict[str | bytes, Run] = {}
    for run in runs:
        require(run.recipe["data.held_out.windows"], f"{run.path} has no held-out loss: data.held_out.windows is 0")
        require(run.has_held_out_loss, f"{run.path} is a drafter, which has no held-out next-token loss")
        if run.tokenizer_content is not None:
            by_content.setdefault(run.tokenizer_content, run)
    if len(by_content) > 1:
        first, *others = by_content.values()
        for other in others:
            ours, theirs = (each.read_tokenizer(load_tokenizer) for each in (first, other))
            difference = ours is not None and theirs is not None and ours.difference(theirs)
            require(
                not difference,
                f"{first.path} and {other.path} have different tokenizers, so their losses do not compare",
            )
    for run in runs:
        require(
            run.about["held_out"] == runs[0].about["held_out"],
            f"{runs[0].path} and {run.path} were measured on different held-out windows, so their losses do not "
            "compare; runs need the same data.held_out, data.seq_len and held-out shards",
        )


def comparable_sets(groups: Sequence[Group]) -> list[list[Group]]:
    """Split the groups into sets whose held-out losses compare, in the order given."""

    def compares(one: Group, other: Group) -> bool:
        try:
            require_comparable([*one.runs, *other.runs])
        except InputError:
            return False
        return True

    sets: list[list[Group]] = []
    for group in groups:
        if (found := next((each for each in sets if compares(each[0], group)), None)) is None:
            sets.append(found := [])
        found.append(group)
    return sets


def differences(base: Run, runs: Sequence[Run]) -> dict[str, dict[str, Any]]:
    """Every key but the names and the seed in which some run differs from `base`, and the values that it takes."""
    found: dict[str, dict[str, Any]] = {}
    for run in runs:
        differing = {key: pair for key, pair in _differing(base, run).items() if key not in _NAMING}
        for key, (theirs, own) in differing.items():
            values = found.setdefault(key, {"baseline": shown(key, theirs), "values": []})["values"]
            values += [shown(key, own)] * (shown(key, own) not in values)
    return found
