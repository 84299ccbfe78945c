"""Bytes from folders, web servers and object stores: exactly those asked for, or an error."""

import functools
import glob
import io
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, BinaryIO

from ...errors import InputError
from ...extras import needed
from ..config import is_remote
from .retry import ATTEMPTS_AT_START, ATTEMPTS_UNDER_WAY, Forbidden, MissingFile, host_of, retry
from .web import fetch_range

STREAM_BLOCK_BYTES = 8 << 20
#: The most requests that are worth having in flight.
THREADS = 64

_setup_lock = threading.Lock()
#: The file that each host last served. While that one is refused too, a 403 means "not now" and not "no such file".
_last_served: dict[str, str] = {}


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def read_range(
    path: str, start: int, length: int, size: int | None = None, attempts: int = ATTEMPTS_AT_START
) -> tuple[bytes, int]:
    """`length` bytes from `start` (fewer only where the file ends), and the size of the file.

    Pass `size` if it is known: a file whose size has changed since is refused.
    """
    fetch = (
        _fetch_web if is_web(path) or path.startswith("hf://") else _fetch_object if is_remote(path) else _fetch_local
    )

    def attempt() -> tuple[bytes, int]:
        content, total = fetch(path, start, length, size)
        if size is not None and total != size:
            raise InputError(f"{path} has changed while in use: it had {size:,} bytes and has {total:,}")
        expected = max(0, min(length, total - start))
        if len(content) != expected:
            raise OSError(f"got {len(content):,} bytes in place of {expected:,}")
        if is_remote(path):
            _last_served[host_of(path)] = path
        return content, total

    try:
        return retry(path, attempt, attempts, exists=size is not None)
    except Forbidden:
        if not (served := _last_served.get(host_of(path))):
            raise
    with suppress(MissingFile):
        retry(served, lambda: fetch(served, 0, 1, None), attempts, exists=True)
    return retry(path, attempt, 2)


def reach_host(path: str) -> None:
    """Read from this file, unless its host has served another, so that a later 403 from there is rightly understood."""
    if is_remote(path) and host_of(path) not in _last_served:
        read_range(path, 0, 1)


def read_all(path: str) -> bytes:
    content, size = read_range(path, 0, STREAM_BLOCK_BYTES)
    return content if len(content) == size else read_range(path, 0, size, size)[0]


def open_stream(path: str) -> BinaryIO:
    """A seekable file for reading in long runs."""
    if is_remote(path):
        return io.BufferedReader(_RemoteFile(path), STREAM_BLOCK_BYTES)
    return retry(path, lambda: open(path, "rb"), 1)


def list_folder(path: str) -> list[str] | None:
    """Every file below a folder, sorted and without hidden ones; None if `path` is no folder."""
    if is_web(path):
        return None
    if not is_remote(path):
        return sorted(retry(path, lambda: _walk(path, ()), 1)) if os.path.isdir(path) else None
    filesystem = _filesystem(path)
    root = filesystem._strip_protocol(path)
    found = retry(path, lambda: filesystem.find(path), ATTEMPTS_AT_START)
    below = [name[len(root) :] for name in found if name.startswith(root + "/")]
    return sorted(path.rstrip("/") + name for name in below if "/." not in name) or None


def match(pattern: str) -> list[str]:
    """What a glob matches, sorted. Any other path matches itself, whether or not it exists."""
    if is_web(pattern) and "*" in pattern:
        raise InputError(f"{pattern}: a web server cannot be searched; name each file, or use a mix file")
    if is_web(pattern) or not glob.has_magic(pattern) or os.path.exists(pattern):
        return [pattern]
    if is_remote(pattern):
        names = retry(pattern, lambda: _filesystem(pattern).glob(pattern), ATTEMPTS_AT_START)
        found = [f"{pattern.partition('://')[0]}://{name}" for name in names]
    else:
        # Folders that exist are meant as they are written, as is the working folder, whatever its name.
        folder = pattern
        while folder and not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        found = glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)
    if not found:
        raise InputError(f"nothing matches {pattern}")
    return sorted(name.rstrip("/") for name in found)


def real_path(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


def distinct(paths: Iterable[str]) -> list[str]:
    """Each file once, though it be named twice or reached through a link too."""
    files: dict[str, str] = {}
    for path in paths:
        files.setdefault(real_path(path), path)
    return list(files.values())


def _walk(folder: str, ancestors: tuple[str, ...]) -> list[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link that leads back up.
        return []
    files = []
    for entry in list(os.scandir(folder)):
        if not entry.name.startswith("."):
            files += _walk(entry.path, (*ancestors, real)) if entry.is_dir() else [entry.path]
    return files


def _filesystem(path: str) -> Any:
    with _setup_lock:
        return _connect(path.partition("://")[0], os.getpid())


@functools.cache
def _connect(protocol: str, process: int) -> Any:
    """One client, so one pool of connections, for each protocol; a forked process needs its own."""
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    configured = fsspec.config.conf.get(protocol, {})
    if protocol in ("http", "https"):
        needed("aiohttp")
        options["client_kwargs"] = {"trust_env": True, **configured.get("client_kwargs", {})}  # For proxies.
    elif protocol == "s3":
        needed("s3fs")
        options["config_kwargs"] = {"max_pool_connections": THREADS, **configured.get("config_kwargs", {})}
    try:
        return fsspec.filesystem(protocol, skip_instance_cache=True, **options)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot read {protocol}:// addresses: {error}") from None


def _fetch_local(path: str, start: int, length: int, size: int | None) -> tuple[bytes, int]:
    # Opened for each read: this costs microseconds, and no more files are open than there are threads.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, length, start), os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)


def _fetch_object(path: str, start: int, length: int, size: int | None) -> tuple[bytes, int]:
    from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

    filesystem = _filesystem(path)
    total = filesystem.size(path) if size is None else size
    end = min(start + length, total)
    if start >= end:
        return b"", total
    if type(filesystem).cat_file is not AbstractFileSystem.cat_file:
        return filesystem.cat_file(path, start=start, end=end), total
    with filesystem.open(path) as file:
        if isinstance(file, AbstractBufferedFile):  # Its `read` fetches megabytes more than it is asked for.
            return file._fetch_range(start, end)[: end - start], total
        file.seek(start)
        return file.read(end - start), total


def _fetch_web(path: str, start: int, length: int, size: int | None) -> tuple[bytes, int]:
    return fetch_range(_filesystem(path if is_web(path) else "https://"), path, start, length)


class _RemoteFile(io.RawIOBase):
    """A remote file whose every block is checked and retried, so that a lost connection loses nothing."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._size = read_range(path, 0, 1)[1]
        self._position = 0
        read_range(path, max(0, self._size - 1), 1, self._size)  # A server that ignores ranges is found out now.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        if length <= 0:
            return 0
        buffer[:length] = read_range(self._path, self._position, length, self._size, ATTEMPTS_UNDER_WAY)[0]
        self._position += length
        return length
