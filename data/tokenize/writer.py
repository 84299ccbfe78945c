"""A folder of shards being written, which can be picked up again after a kill at any moment."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...errors import InputError
from ...locking import FolderLock, Taken
from ..shards.manifest import HELD_OUT_FOLDER, Manifest, is_held_out
from .stream import Bookmark

_LOCK = ".tokenize"
#: In the folder while it is claimed, and after a kill.
CLAIM_FILES = {f"{_LOCK}.lock", f"{_LOCK}.lease"}


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make the folder, and keep a second run out of it. A folder made in vain is removed again."""
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FolderLock(folder, _LOCK)
    try:
        lock.acquire()
        yield
        lock.check()
    except Taken as error:
        raise InputError(f"another `ncp tokenize` ({error.holder}) is writing to {folder}") from None
    finally:
        lock.release()
        with suppress(OSError):
            if not (folder / f"{_LOCK}.lease").exists():  # or both files are another run's
                (folder / f"{_LOCK}.lock").unlink(missing_ok=True)
            if not existed and not any(folder.iterdir()):
                folder.rmdir()


def check_whole(folder: Path, manifest: Manifest) -> None:
    for name, tokens in manifest.shards.items():
        path = folder / name
        if not path.is_file() or path.stat().st_size < tokens * np.dtype(manifest.dtype).itemsize:
            raise InputError(f"{path} is missing or cut short: remove {folder} and start again")


class ShardWriter:
    """Appends documents to headerless shards, and keeps the manifest's counts.

    The saved manifest is the truth: whatever was written after it is cut off when the folder is opened again.
    """

    def __init__(self, folder: Path, manifest: Manifest, shard_tokens: int) -> None:
        self._folder = folder
        self._manifest = manifest
        self._shard_tokens = shard_tokens
        self._current = {is_held_out(name): name for name in sorted(manifest.shards)}
        self._files: dict[bool, BinaryIO] = {}
        self._roll_back()

    def append(self, ids: np.ndarray, held_out: bool) -> None:
        """Documents are never split: a new shard starts once the last has reached its size."""
        shards = self._manifest.shards
        name = self._current.get(held_out)
        if name is None or shards[name] >= self._shard_tokens:
            self._close(held_out)
            number = sum(is_held_out(other) == held_out for other in shards)
            name = self._current[held_out] = f"{HELD_OUT_FOLDER + '/' if held_out else ''}part-{number:06}.npy"
            shards[name] = 0
        if held_out not in self._files:
            (self._folder / name).parent.mkdir(exist_ok=True)
            self._files[held_out] = (self._folder / name).open("ab", buffering=1 << 20)
        self._files[held_out].write(ids.data)
        shards[name] += len(ids)
        self._manifest.documents += 1

    def commit(self, bookmark: Bookmark, finished: bool) -> None:
        self.close()
        self._manifest.bookmark, self._manifest.finished = bookmark._asdict(), finished
        self._manifest.save(self._folder)

    def close(self) -> None:
        for held_out in list(self._files):
            self._close(held_out)

    def _close(self, held_out: bool) -> None:
        if file := self._files.pop(held_out, None):
            with file:
                file.flush()
                os.fsync(file.fileno())

    def _roll_back(self) -> None:
        width = np.dtype(self._manifest.dtype).itemsize
        for path in [*self._folder.glob("*.npy"), *self._folder.glob(f"{HELD_OUT_FOLDER}/*.npy")]:
            name = path.relative_to(self._folder).as_posix()
            if name in self._manifest.shards:
                os.truncate(path, self._manifest.shards[name] * width)
            elif re.fullmatch(r"part-\d{6}\.npy", path.name):
                path.unlink()
