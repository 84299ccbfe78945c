"""Loads a trained drafter, for the target that it was trained on and no other."""

from dataclasses import fields
from pathlib import Path

import torch

from ...errors import InputError
from ...settings import require
from ..storage.base import BASE_FOLDER, weights_digest
from ..storage.checkpoint import MANIFEST, Checkpoint, checkpoints_in, run_of
from ..storage.loading import StoredModel, open_model, open_newest
from .config import DraftConfig
from .network import PREFIX, Drafter


def _held_checkpoint(path: Path) -> Checkpoint:
    require((path / MANIFEST).is_file(), f"there is no run or checkpoint of a drafter at {path}")
    stored = Checkpoint(path)
    stored.hold()
    return stored


def open_drafter(name: str | Path) -> tuple[Checkpoint, DraftConfig]:
    """A drafter's checkpoint, or the newest of its run."""
    path = Path(name).expanduser()
    stored = open_newest(path, _held_checkpoint) if checkpoints_in(path / "checkpoints") else _held_checkpoint(path)
    values = stored.manifest.recipe.get("draft", {})
    require(
        values.get("layers"), f"{stored.path} holds a language model, not a drafter; the recipe draft-small trains one"
    )
    if unknown := sorted(values.keys() - {field.name for field in fields(DraftConfig)}):
        raise InputError(f"the drafter has options that this release does not implement: {', '.join(unknown)}")
    return stored, DraftConfig(**values)


def _refuse_other_target(stored: Checkpoint, target: StoredModel) -> None:
    base, kept = stored.manifest.base, run_of(stored.path) / BASE_FOLDER
    assert base is not None
    if (digest := weights_digest(target.config, target)) != base.digest:
        raise InputError(
            f"the drafter {stored.path} was trained on {base.hub_name or base.path} (weights {base.digest[:12]}), "
            f"not on {target.path} (weights {digest[:12]}). Train a drafter for this model, or generate from that one"
            + (f", which is kept in {kept}" if kept.is_dir() else "")
        )


@torch.no_grad()
def load_drafter(
    name: str | Path,
    target: StoredModel | str | Path,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Drafter:
    """Reads all the target's weights, to make sure that they are those the drafter was trained on."""
    stored, config = open_drafter(name)
    target = open_model(target) if isinstance(target, str | Path) else target
    stored.verify(stored.files(with_optimizer=False))
    _refuse_other_target(stored, target)
    with torch.device("meta"):
        drafter = Drafter(target.config, config)
    for own, parameter in drafter.to(dtype).to_empty(device=device).named_parameters():
        parameter.copy_(stored.rows(PREFIX + own, parameter.shape, 0, len(parameter)))
    return drafter.eval()
