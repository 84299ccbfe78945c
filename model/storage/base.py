"""The model that a run builds on and does not save: what identifies it, and where to look for it."""

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ...files import writing
from ..config import ModelConfig
from ..weights import Weights, parameter_shapes
from .checkpoint import MANIFEST, Checkpoint
from .manifest import Base

#: In a run folder: its base, or a link to it.
BASE_FOLDER = "base"
NUMBERS_A_READ = 1 << 24


def weights_digest(config: ModelConfig, weights: Weights) -> str:
    """The same for a checkpoint on any number of shards and for its export: it covers values, not files."""

    def digest(entry: tuple[str, tuple[int, ...]]) -> bytes:
        name, shape = entry
        hashed = hashlib.sha256(f"{name} {shape}".encode())
        stride = max(NUMBERS_A_READ // shape[-1], 1)
        for start in range(0, shape[0], stride):
            rows = weights.rows(name, shape, start, min(start + stride, shape[0]))
            hashed.update(rows.float().contiguous().numpy().data)
        return hashed.digest()

    shapes = parameter_shapes(replace(config, mtp=False))  # which an export leaves out
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return hashlib.sha256(b"".join(pool.map(digest, sorted(shapes.items())))).hexdigest()


def base_at(base: Base, path: Path, run: Path) -> Base:
    return replace(base, path=str(path.absolute()), relative_path=os.path.relpath(path.resolve(), run.resolve()))


def places_of(base: Base, run: Path) -> list[str | Path]:
    paths = (path.resolve() for path in (Path(base.path), run / base.relative_path, run / BASE_FOLDER))
    return [*filter(Path.is_dir, dict.fromkeys(paths)), *([base.hub_name] if base.hub_name else [])]


def keep_weights(stored: Checkpoint, run: Path) -> None:
    """So that they outlast the pruning of the checkpoint by its own run. Hard links take no room."""
    kept = run / BASE_FOLDER
    with writing(kept):
        if kept.is_symlink():  # from a start that never saved; what it leads to is not ours
            kept.unlink()
        kept.mkdir(exist_ok=True)
        for name in *stored.files(with_optimizer=False), MANIFEST:
            (kept / name).unlink(missing_ok=True)
            try:
                (kept / name).hardlink_to(stored.path / name)
            except OSError:  # another file system, or one without links
                shutil.copyfile(stored.path / name, kept / name)
