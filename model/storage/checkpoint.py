"""The stored form of a checkpoint: tensors as row ranges in safetensors files, and a JSON manifest.

Nothing in it is pickled, so opening one runs no code from it. `train/checkpoint.py` writes them.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...data.config import DataConfig, moved_with
from ...errors import InputError
from ..config import ModelConfig
from .manifest import FORMAT_VERSION, Manifest, manifest_digest

if TYPE_CHECKING:
    from torch import Tensor

MANIFEST, TOKENIZER = "manifest.json", "tokenizer.json"
WEIGHTS, OPTIMIZER = "weights", "optimizer"


class Damaged(InputError):
    """A checkpoint that is not as it was written."""


def shard_rows(rows: int, shard: int, shards: int) -> tuple[int, int]:
    """The rows that one shard holds: equal parts rounded up, so that the last ones may be short or empty."""
    size = -(-rows // shards)
    return min(shard * size, rows), min((shard + 1) * size, rows)


def part_name(kind: str, shard: int) -> str:
    return f"{kind}-{shard:05d}.safetensors"


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By step, oldest first. Unfinished and damaged ones have other names."""
    matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def run_of(checkpoint: Path) -> Path:
    """The run folder, or the checkpoint itself if it was copied out of one."""
    checkpoint = checkpoint.resolve()
    return checkpoint.parents[1] if checkpoint.parent.name == "checkpoints" else checkpoint


def is_checkpoint(path: Path) -> bool:
    try:
        return bool(Checkpoint(path))
    except Damaged:
        return False


class Checkpoint:
    """A checkpoint on disk. Opening it reads its manifest alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            values = json.loads((path / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError) as error:
            raise Damaged(f"{path / MANIFEST} is missing or unreadable: {error}") from None
        if not isinstance(values, dict) or values.get("sha256") != manifest_digest(values):
            raise Damaged(f"{path / MANIFEST} does not match its checksum")
        if (version := values["version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade ncp-pretrain"
            )
        self.manifest = manifest = Manifest.from_dict(values)
        self.step, self.config = manifest.step, ModelConfig.from_dict(manifest.recipe["model"]).without_added_losses()
        #: Its file or its name on the Hub. `tokenizer_of` reads it.
        self.tokenizer = str(path / TOKENIZER) if TOKENIZER in manifest.files else manifest.tokenizer
        self._open: dict[str, Any] = {}

    def locate(self, path: str) -> str:
        """Where a path of its recipe is now, if that has moved together with the run."""
        return moved_with(self.manifest.recipe["run"]["dir"], str(run_of(self.path)))(path)

    def data_config(self) -> DataConfig:
        return DataConfig.from_dict(self.manifest.recipe["data"]).located(self.locate)

    @property
    def has_optimizer(self) -> bool:
        """Users delete its files to save room."""
        return any((self.path / name).exists() for name in self.manifest.files if name.startswith(OPTIMIZER))

    def holds(self, name: str) -> bool:
        return name in self.manifest.shapes[WEIGHTS]

    def files(self, with_optimizer: bool) -> list[str]:
        return [name for name in self.manifest.files if with_optimizer or not name.startswith(OPTIMIZER)]

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            path, written = self.path / name, self.manifest.files[name]
            if not path.is_file():
                raise Damaged(f"{path} is missing")
            if (size := path.stat().st_size) != written["bytes"]:
                raise Damaged(f"{path} has {size} bytes, not {written['bytes']}")
            if describe_file(path) != written:
                raise Damaged(f"{path} does not match its checksum")

    def rows(self, name: str, shape: Sequence[int], start: int, stop: int, kind: str = WEIGHTS) -> "Tensor":
        stored = self.manifest.shapes[kind].get(name)
        if stored != list(shape):
            found = "is not there" if stored is None else f"has shape {stored}"
            raise InputError(f"{name} of shape {list(shape)} is needed from {self.path}, but {found}")
        shards = self.manifest.shards
        import torch  # here, so that `ncp status` need not wait for it
        from safetensors import safe_open

        pieces = [torch.empty(0, *shape[1:])]
        for shard in range(shards):
            first, last = shard_rows(shape[0], shard, shards)
            if max(first, start) < min(last, stop):
                file = part_name(kind, shard)
                if file not in self._open:
                    self._open[file] = safe_open(self.path / file, "pt")
                pieces.append(self._open[file].get_slice(name)[max(start - first, 0) : min(stop, last) - first])
        return torch.cat(pieces)
