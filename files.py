"""Writing files so that a crash loses nothing, and a failure says where."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError
from .redaction import redact


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # as some network file systems answer for a folder
            raise
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: str | bytes) -> None:
    """Replace a file atomically: it has its old content or its new one, whenever the process dies.

    Only its owner can read a recipe or a job script that holds a password or a token.
    """
    is_private = path.suffix in (".yaml", ".sbatch") and isinstance(content, str) and redact(content) != content
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            partial.unlink(missing_ok=True)
            partial.touch(0o600 if is_private else 0o666)
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        with writing(folder):
            folder.mkdir(exist_ok=True)
        write_whole(folder / name, content)
