"""Fills an output folder so that a reader never sees half a model, and a repeat clears what a killed attempt left."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...files import sync, write_whole
from ...locking import FolderLock
from ...settings import require

STAGING = ".ncp-partial"
#: An empty file system has this folder at its root.
LOST_AND_FOUND = "lost+found"


@contextmanager
def filling(out: Path, last: str) -> Iterator[Path]:
    """Yield a hidden folder to write into, and move its files to `out`, which must be new or empty, on success.

    A new `out` appears in one rename. An existing one is never replaced, since it may be a mount point or a shell's
    working folder: its files are moved in one by one, and the one named `last` completes it.
    """
    beside = out.with_name(f".{out.name}{STAGING}") if out.name else out / STAGING
    staging = out / STAGING if out.is_dir() and not beside.exists() else beside
    files, moved = staging / "files", staging / "moved.json"
    if not staging.exists():
        _require_empty(out)
    staging.mkdir(parents=True, exist_ok=True)
    lock = FolderLock(staging, "export")
    lock.acquire()
    try:
        _take_back(moved, out)
        _require_empty(out)
        shutil.rmtree(files, ignore_errors=True)
        files.mkdir()
        yield files
        names = sorted((path.name for path in files.iterdir()), key=lambda name: name == last)
        for name in names:
            sync(files / name)
        _require_empty(out)
        if out.exists():
            write_whole(moved, json.dumps(names))
            for name in names:
                shutil.move(files / name, out / name)
            moved.unlink()
        else:
            files.rename(out)
        sync(out)
    finally:
        with suppress(OSError):
            _take_back(moved, out)
        shutil.rmtree(staging, ignore_errors=True)
        lock.release()
        with suppress(OSError):  # NFS keeps the folder for as long as the lock's file is open
            staging.rmdir()


def _require_empty(out: Path) -> None:
    require(
        not out.exists() or (out.is_dir() and {path.name for path in out.iterdir()} <= {STAGING, LOST_AND_FOUND}),
        f"{out} exists and is not an empty folder; an export overwrites nothing",
    )


def _take_back(moved: Path, out: Path) -> None:
    """Remove the files that an unfinished attempt had already moved into `out`."""
    if moved.exists():
        for name in reversed(json.loads(moved.read_bytes())):
            (out / Path(name).name).unlink(missing_ok=True)
        moved.unlink()
