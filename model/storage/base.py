"""The model that a run builds on and does not save: what identifies it, and where to look for it."""

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from ...files import writing
from ..config import ModelConfig
from ..weights import Weights, parameter_shapes
from .adapted import Adapted
from .checkpoint import MANIFEST, Checkpoint
from .folder import ModelFolder, weight_files
from .manifest import Base

#: In a run folder: its base, or a link to it.
BASE_FOLDER = "base"
#: What a model folder needs beside its weights: its config, tokenizer, chat templates, card and parts.
DESCRIBING_FILES = ("*.json", "*.jinja", "additional_chat_templates/*.jinja", "README.md", "part-*.py")
NUMBERS_A_READ = 1 << 24
#: A model folder up to this size is copied, since writing over a file in place also changes its hard links.
MOST_BYTES_TO_COPY = 1 << 30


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


def keep_weights(stored: Checkpoint | ModelFolder, run: Path) -> None:
    """Put a model into the run's folder, so that it outlasts its own. Hard links take no room.

    An adapted model is kept with its own base, unless that can be fetched from the Hub again.
    """
    kept = run / BASE_FOLDER
    names = _files_of(stored)
    with writing(kept):
        size = sum((stored.path / name).stat().st_size for name in names)
        if kept.is_symlink():  # from a start that never saved; what it leads to is not ours
            kept.unlink()
        elif kept.exists():
            shutil.rmtree(kept)
        for name in names:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(stored, Checkpoint) or size > MOST_BYTES_TO_COPY:
                with suppress(OSError):  # another file system, or one without links
                    (kept / name).hardlink_to((stored.path / name).resolve())
            if not (kept / name).exists():
                shutil.copyfile(stored.path / name, kept / name)
    if isinstance(stored, Adapted) and stored.manifest.base and not stored.manifest.base.hub_name:
        keep_weights(cast(Checkpoint | ModelFolder, stored.base()), kept)


def _files_of(stored: Checkpoint | ModelFolder) -> list[str]:
    if isinstance(stored, Checkpoint):
        return [*stored.files(with_optimizer=False), MANIFEST]
    described = (path for pattern in DESCRIBING_FILES for path in stored.path.glob(pattern) if path.is_file())
    return [*weight_files(stored.path), *(str(path.relative_to(stored.path)) for path in described)]
