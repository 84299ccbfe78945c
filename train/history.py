"""What a run's weights have cost, with all that they inherited, and which of its settings may change on the way."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..data.config import moved_with
from ..errors import InputError
from ..model.cost import flops_per_token
from ..model.storage.checkpoint import Checkpoint, checkpoints_in, is_checkpoint, run_of
from ..model.storage.loading import StoredModel, open_model
from ..model.storage.manifest import Change, Cost, History
from ..model.weights import parameter_shapes
from .dotted_keys import differences
from .optim.schedule import rewarm_after
from .recipe import TrainRecipe

PART_KEYS = ("model.parts.*.digest", "model.parts.*.options.*")
#: These alter what a run learns or which checkpoints it keeps, so only a key that is typed may change them.
DELIBERATE_KEYS = (
    *("optim.*", "loss.*", "draft.*", "graft.*", "checkpoint.*"),
    *("train.steps", "train.skip_batches", "train.precision", "train.float8", *PART_KEYS),
)


def changed_keys(stored: Checkpoint, recipe: TrainRecipe, keys: tuple[str, ...]) -> dict[str, tuple[Any, Any]]:
    """`keys` may hold patterns, such as `optim.*`."""
    found = differences(TrainRecipe.from_sections(stored.manifest.recipe).settings(), recipe.settings())
    return {key: values for key, values in found.items() if any(fnmatchcase(key, each) for each in keys)}


def names_its_parent(recipe: TrainRecipe, stored: Checkpoint) -> bool:
    """Whether `train.init_from` means what it did, though the parent may be gone or have moved."""
    sections, now = stored.manifest.recipe, recipe.train.init_from
    if not (then := sections["train"]["init_from"]) or not now:
        return False
    path, moved = (
        os.path.expanduser(now),
        os.path.join(str(recipe.run.dir), os.path.relpath(then, sections["run"]["dir"])),
    )
    if now == then or os.path.realpath(path) in (os.path.realpath(then), os.path.realpath(os.path.normpath(moved))):
        return True
    try:
        found = open_model(Path(path))
    except InputError:
        return False
    return not recipe.has_base and identity_of(found) == history_of(stored).parent


def own_checkpoint(recipe: TrainRecipe) -> Checkpoint | None:
    """Return the newest checkpoint in `run.dir`, unless the run there has another parent than the recipe names."""
    saved = checkpoints_in(Path(recipe.run.dir, "checkpoints")) if recipe.run.dir else {}
    if (path := next(filter(is_checkpoint, reversed(saved.values())), None)) is None:
        return None
    stored = Checkpoint(path)
    is_branch = recipe.train.init_from or stored.manifest.recipe["train"]["init_from"]
    return stored if not is_branch or names_its_parent(recipe, stored) else None


def identity_of(stored: StoredModel) -> str:
    """Tells models apart wherever they lie.

    A folder has no checksums. It is known by the first rows of some tensors, one of which any kind of training changes.
    """
    if isinstance(stored, Checkpoint):
        return stored.manifest.sha256
    sampled = "embed.", "head.", "concepts.heads.bias", f"decoder.stack.blocks.{stored.config.decoder_layers - 1}."
    shapes = parameter_shapes(stored.config).items()
    rows = (stored.rows(name, shape, 0, 1) for name, shape in shapes if name.startswith(sampled))
    return hashlib.sha256(b"".join(row.float().numpy().tobytes() for row in rows)).hexdigest()


def history_of(stored: Checkpoint) -> History:
    return stored.manifest.history or first_format_history(stored.manifest.recipe, run_of(stored.path))


def continued(stored: Checkpoint, recipe: TrainRecipe, keys: Iterable[str] = ()) -> History:
    """The history of a run that goes on from this checkpoint under this recipe."""
    history, before = history_of(stored), TrainRecipe.from_sections(stored.manifest.recipe)
    changed = changed_keys(stored, recipe, (*DELIBERATE_KEYS, *keys))
    changes = (*history.changes, *(Change(stored.step, key, *values) for key, values in changed.items()))
    return replace(history, changes=changes, rewarm=rewarm_after(stored.step, before, history.rewarm, recipe))


def cost_of(stored: StoredModel) -> Cost:
    """All that a model's weights have cost, as far as it is on record."""
    unknown = Cost(since=str(stored.path.resolve()), since_digest=identity_of(stored))
    if not isinstance(stored, Checkpoint):
        return unknown
    manifest, recipe = stored.manifest, TrainRecipe.from_sections(stored.manifest.recipe)
    if manifest.flops_per_token is not None:
        return history_of(stored).inherited.plus(manifest.tokens or 0, manifest.flops_per_token, manifest.seconds)
    if recipe.has_base or recipe.data.pairs:  # version 1 stored no counts, and for these they cannot be worked out
        return unknown
    return history_of(stored).inherited.plus(stored.step * recipe.tokens_a_step, _flops(recipe), manifest.seconds)


def _flops(recipe: TrainRecipe) -> float:
    return flops_per_token(recipe.model, recipe.data.seq_len).total if recipe.model.vocab_size else 0


def first_format_history(sections: dict[str, Any], run: Path, flops: float | None = None) -> History:
    """Version 1 recorded none. What a branch inherited is known only if its parent is still where it was."""
    recipe = TrainRecipe.from_sections(sections)
    train, parent_cost = recipe.train, Cost()
    if train.init_from:
        parent = Path(moved_with(str(recipe.run.dir), str(run))(train.init_from))
        try:
            if train.init_with == "progress":  # its counts go on from those of the parent's run
                run_of_parent = parent.parents[1] if parent.parent.name == "checkpoints" else parent
                saved = checkpoints_in(run_of_parent / "checkpoints")
                return History(history_of(Checkpoint(saved[max(saved)] if saved else parent)).inherited)
            parent_cost = cost_of(Checkpoint(parent))
        except InputError:
            parent_cost = Cost(since=str(parent))
    return History(parent_cost.plus(-train.start_step * recipe.tokens_a_step, flops or _flops(recipe), 0))
