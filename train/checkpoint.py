"""Writing checkpoints in the background, and finding the newest sound one.

The format is in `model/storage/checkpoint.py`. A checkpoint is written under another name, and gets its own
only when every file and the manifest are on the disk, so it is complete or absent.
"""

import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..errors import InputError
from ..files import sync
from ..model.storage.checkpoint import (
    MANIFEST,
    Checkpoint,
    Damaged,
    checkpoints_in,
    describe_file,
    part_name,
    step_name,
)
from ..model.storage.manifest import Manifest
from .config import is_due
from .distributed.hardware import synchronise
from .distributed.ranks import Ranks
from .distributed.sharding import local
from .distributed.watchdog import WRITER_THREAD
from .folder import RunFolder
from .recipe import TrainRecipe

PARTIAL, REMOVED = ".partial-", ".removed-"


def verify(stored: Checkpoint, ranks: Ranks, with_optimizer: bool) -> None:
    """The ranks share the files out, so that each byte is checked once."""
    with ranks.together():
        stored.verify(stored.files(with_optimizer)[ranks.rank :: ranks.world])


def newest_sound(
    folder: RunFolder, last_step: int, ranks: Ranks, say: Callable[[str], None]
) -> tuple[Checkpoint | None, list[Path]]:
    """With the damaged checkpoints that are newer. None means that the run has never saved."""
    damaged: list[Path] = []
    for path in reversed(ranks.from_leader(lambda: checkpoints_in(folder.checkpoints)).values()):
        try:
            with ranks.together():
                stored = Checkpoint(path)
                if (goes_on := stored.step < last_step) and not stored.has_optimizer:
                    raise InputError(
                        f"{path} has lost its optimiser files, so the run cannot go on from it. Restore them, or "
                        f"start a new run.dir from its weights with train.init_from={path}"
                    )
            verify(stored, ranks, with_optimizer=goes_on)
            return stored, damaged
        except Damaged as damage:
            say(f"Damaged checkpoint: {damage}; trying the one before.")
            damaged.append(path)
    with ranks.together():
        if damaged or folder.about()["has_saved"] or any(folder.checkpoints.glob("damaged-*")):
            raise InputError(
                f"the run in {folder.path} has no sound checkpoint left, and will not start afresh over its history; "
                f"restore one into {folder.checkpoints}, or choose another run.dir"
            )
    return None, []


def set_aside(path: Path) -> Path:
    names = (path.with_name(f"damaged-{path.name}-{number}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


class Checkpointer:
    def __init__(self, folder: RunFolder, recipe: TrainRecipe, ranks: Ranks, files: dict[str, bytes]) -> None:
        """`files` go into every checkpoint as they are."""
        self.folder, self.config, self.ranks, self.files = folder, recipe.checkpoint, ranks, files
        self.is_milestone = recipe.is_milestone
        self.group = ranks.new_host_group()  # the writing thread's own
        self.writer = ThreadPoolExecutor(1, WRITER_THREAD)
        self.pending: Future[None] | None = None
        self.last_time = time.monotonic()
        ranks.from_leader(self._clear_leftovers)

    def is_due(self, step: int) -> bool:
        """Clocks differ, so the ranks must agree on the answer."""
        minutes = self.config.every_minutes
        overdue = minutes is not None and time.monotonic() - self.last_time >= 60 * minutes
        return overdue or is_due(step, self.config.every) or self.is_milestone(step)

    def save(self, manifest: Manifest, parts: dict[str, Iterable[tuple[str, Tensor]]]) -> None:
        """Copies this rank's rows to the host, and returns while they are written."""
        self.wait()
        tensors = {kind: dict(named) for kind, named in parts.items()}
        shapes = {kind: {name: list(each.shape) for name, each in named.items()} for kind, named in tensors.items()}
        ranks, copies = self.ranks, {}
        for number, (kind, named) in enumerate(tensors.items()):
            # All replicas hold the same values, so they take the files in turn, and no node copies and hashes them all.
            if (ranks.shard * len(tensors) + number) % ranks.replicas == ranks.replica:
                copies[part_name(kind, ranks.shard)] = {name: _on_host(each) for name, each in named.items()}
        synchronise(ranks.device)
        self.pending = self.writer.submit(self._write, copies, replace(manifest, shapes=shapes))
        self.last_time = time.monotonic()

    def has_failed(self) -> bool:
        """This rank's view of the last save. It does not wait for one that is under way."""
        return self.pending is not None and self.pending.done() and self.pending.exception() is not None

    def raise_failure(self) -> None:
        if self.pending is not None and self.pending.done():
            pending, self.pending = self.pending, None
            pending.result()

    def wait(self) -> None:
        with self.ranks.together():
            if self.pending is not None:
                self.pending.exception()
            self.raise_failure()

    def close(self) -> None:
        """Lets a save that is under way finish, however the run ends."""
        self.writer.shutdown()

    def _write(self, copies: dict[str, dict[str, Tensor]], manifest: Manifest) -> None:
        step = manifest.step
        partial = self.folder.checkpoints / f"{PARTIAL}{step_name(step)}"
        written: dict[str, Any] | str
        try:
            written = {name: _write_part(partial / name, copies.pop(name)) for name in list(copies)}
        except (OSError, SafetensorError, InputError) as error:
            written = str(error)
        everyones = self.ranks.gather(written, self.group)
        if not self.ranks.is_leader:
            return
        try:
            files: dict[str, Any] = {}
            for each in everyones:
                if isinstance(each, str):
                    raise OSError(each)
                files |= each
            self._commit(partial, replace(manifest, files=files))
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise InputError(
                f"could not save step {step} in {self.folder.checkpoints}: {error}. Earlier checkpoints are whole."
            ) from None
        if not manifest.optimizer["guard"]["non_finite_streak"]:  # or a diverged run would lose its last good ones
            self._prune()

    def _commit(self, partial: Path, manifest: Manifest) -> None:
        for name, content in self.files.items():
            (partial / name).write_bytes(content)
            sync(partial / name)
            manifest.files[name] = describe_file(partial / name)
        (partial / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
        # The rows of the steps so far must outlast a power cut too, since they will not be written again.
        for path in partial / MANIFEST, partial, self.folder.metrics:
            sync(path)
        self.folder.lock.check()
        partial.rename(self.folder.checkpoints / step_name(manifest.step))
        sync(self.folder.checkpoints)
        self.folder.describe(has_saved=True)

    def _prune(self) -> None:
        if self.config.keep is None:
            return
        for step, path in list(checkpoints_in(self.folder.checkpoints).items())[: -self.config.keep]:
            if not (self.is_milestone(step) or _is_kept_for_good(path)):
                shutil.rmtree(path.rename(path.with_name(REMOVED + path.name)), ignore_errors=True)

    def _clear_leftovers(self) -> None:
        self.folder.checkpoints.mkdir(exist_ok=True)
        for prefix in PARTIAL, REMOVED:
            for path in self.folder.checkpoints.glob(f"{prefix}step-*"):
                shutil.rmtree(path)


def _on_host(tensor: Tensor) -> Tensor:
    """Start to copy this rank's rows to the host. PyTorch puts a non-blocking copy from a GPU into pinned memory."""
    return local(tensor).to("cpu", non_blocking=True, copy=True)


def _is_kept_for_good(path: Path) -> bool:
    """A milestone, even of an earlier recipe; a model that was once finished; and whatever is not ours alone."""
    try:
        manifest = Checkpoint(path).manifest
    except InputError:
        return True
    step, recipe = manifest.step, TrainRecipe.from_sections(manifest.recipe)
    is_ours = not path.is_symlink() and {each.name for each in path.iterdir()} <= {*manifest.files, MANIFEST}
    return recipe.is_milestone(step) or step == recipe.train.steps or not is_ours


def _write_part(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{name} is no longer finite")
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, and would shut a team out
    sync(path)
    return describe_file(path)
