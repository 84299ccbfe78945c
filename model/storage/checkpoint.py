"""The stored form of a checkpoint: tensors as row ranges in safetensors files, and a JSON manifest.

Nothing in it is pickled, so opening one runs no code from it. `train/checkpoint.py` writes them.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ...data.config import DataConfig, moved_with
from ...data.tokenize.tokenizer import Tokenizer
from ...data.tokenize.tokenizer_files import load_tokenizer
from ...errors import InputError
from ...redaction import restore_secrets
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
        return {"bytes": os.fstat(file.fileno()).st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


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
        except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError) as error:
            raise Damaged(f"{path / MANIFEST} is missing or unreadable: {error}") from None
        if not isinstance(values, dict) or values.get("sha256") != manifest_digest(values):
            raise Damaged(f"{path / MANIFEST} does not match its checksum")
        if (version := values["version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade ncp-pretrain"
            )
        self.manifest = manifest = Manifest.from_dict(values)
        if any(Path(name).name != name for name in manifest.files):
            raise Damaged(f"{path / MANIFEST} lists files outside its folder")
        self.step, self.config = manifest.step, ModelConfig.from_dict(manifest.recipe["model"]).without_added_losses()
        #: Its file or its name on the Hub. `tokenizer_of` reads it.
        self.tokenizer = str(path / TOKENIZER) if TOKENIZER in manifest.files else manifest.tokenizer
        self._open: dict[str, Any] = {}
        self._held: dict[str, memoryview] = {}

    def hold(self) -> None:
        """Map the model's files into memory, so that they stay readable if the run prunes this checkpoint.

        A mapping reads nothing and keeps no file descriptor. Files that are missing or damaged are left to `verify`.
        """
        import torch
        from safetensors import SafetensorError, safe_open

        for name in self.files(with_optimizer=False):
            with suppress(OSError, RuntimeError, SafetensorError):
                path = self.path / name
                content = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8, device="cpu")
                self._held[name] = content.numpy().data
                if name.startswith(WEIGHTS):
                    self._open[name] = safe_open(path, "pt")
        if self.is_removed:
            raise Damaged(f"{self.path} was removed while it was being opened")

    @property
    def is_removed(self) -> bool:
        """Return True once the checkpoint is gone. Pruning renames the folder first, so all its files go at once."""
        return not (self.path / MANIFEST).exists()

    def load_tokenizer(self) -> Tokenizer:
        """Load the tokenizer that the checkpoint records, from the held files if the checkpoint has been pruned."""
        name = str(self.tokenizer)
        if TOKENIZER not in self._held:
            return load_tokenizer(name)
        try:
            tokenizer = load_tokenizer(name)
            if not self.is_removed:  # otherwise it may have missed its side files
                return tokenizer
        except InputError:
            if not self.is_removed:
                raise
        with TemporaryDirectory() as folder:
            for file in (file for file in self._held if not file.startswith(WEIGHTS)):
                Path(folder, file).write_bytes(self._held[file])
            return replace(load_tokenizer(folder), name=name)

    def locate(self, path: str) -> str:
        """Where a path of its recipe is now, if that has moved together with the run."""
        return moved_with(self.manifest.recipe["run"]["dir"], str(run_of(self.path)))(path)

    def data_config(self) -> DataConfig:
        sections = restore_secrets(self.manifest.recipe, run_of(self.path) / "recipe.yaml")
        return DataConfig.from_dict(sections["data"]).located(self.locate)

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
            try:
                found = describe_file(path)
            except (FileNotFoundError, IsADirectoryError):
                if name not in self._held:
                    raise Damaged(f"{path} is missing") from None
                found = {"bytes": len(self._held[name]), "sha256": hashlib.sha256(self._held[name]).hexdigest()}
            if found["bytes"] != written["bytes"]:
                raise Damaged(f"{path} has {found['bytes']} bytes, not {written['bytes']}")
            if found != written:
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
