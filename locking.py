"""Keeps a second job out of a folder, on any file system.

POSIX locks are missing on some cluster file systems, and on others hold only within a node without saying so. So the
holder also keeps a lease: a file that it alone created, and touches for as long as it lives.
"""

import errno
import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .errors import InputError
from .files import writing

HEARTBEAT_SECONDS, POLL_SECONDS = 2.0, 0.25
#: A lease that is not touched for this long has lost its holder.
SILENCE_SECONDS = 60.0
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
#: By process and real path. A POSIX lock does not keep its own process out, whose second `close` would drop it.
_held: dict[tuple[int, Path], "FolderLock"] = {}


class Taken(InputError):
    def __init__(self, message: str, holder: str = "") -> None:
        super().__init__(message)
        self.holder = holder


class _Lease(NamedTuple):
    inode: int
    content: bytes
    touched: int

    @property
    def facts(self) -> dict[str, Any]:
        """Empty if a crash or a full disk cut the file short."""
        with suppress(ValueError, TypeError):
            return dict(json.loads(self.content))
        return {}


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _place() -> dict[str, str]:
    """The machine, and the set of processes within it: a container may number its own."""
    try:
        boot, pids = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")
    except OSError:
        boot = pids = ""
    return {"machine": f"{socket.gethostname()} {boot}", "pids": pids}


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with its number. None if it has ended, and empty if the system does not say."""
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].decode().split()
    except OSError as error:
        return None if isinstance(error, ProcessLookupError) else ""
    return None if state == "Z" else fields[18]


@contextmanager
def _unless_disk_is_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise


class FolderLock:
    """A POSIX lock on NAME.lock, which stays in the folder, and a lease in NAME.lease, which goes on release."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._lock_path, self._lease_path = folder.absolute() / f"{name}.lock", folder.absolute() / f"{name}.lease"
        self._descriptor: int | None = None
        self._lease: _Lease | None = None
        self._heartbeat: threading.Thread | None = None
        self._released = threading.Event()

    def acquire(self) -> None:
        """Raises Taken if the holder lives. To learn that one on another machine is dead takes SILENCE_SECONDS."""
        key = os.getpid(), self._lock_path.resolve()
        if key in _held:
            raise self._taken(_this_process())
        _held[key] = self
        try:
            with writing(self._lock_path):
                is_locked = self._lock()
            with writing(self._lease_path):
                self._take_lease(is_locked)
        except BaseException:
            self.release()
            raise
        self._released.clear()
        self._heartbeat = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._heartbeat.start()

    def sign(self) -> None:
        """Names this process in NAME.lock. It must not open that file any other way, or it loses the POSIX lock."""
        assert self._descriptor is not None
        with writing(self._lock_path), _unless_disk_is_full():
            os.ftruncate(self._descriptor, os.pwrite(self._descriptor, f"{_this_process()}\n".encode(), 0))
            os.fsync(self._descriptor)

    def check(self) -> None:
        """A holder that was suspended or cut off for long enough may have been replaced."""
        with writing(self._lease_path):
            found = self._read_lease()
        if not self._is_ours(found):
            cause = f"another job ({_holder(found)}) took it over" if found else f"{self._lease_path} was removed"
            raise InputError(f"this job has lost its lock on {self._folder}: {cause}")

    def holder(self) -> tuple[str, bool] | None:
        """Who has the lease and whether it lives, without a wait. On another machine, the clock says."""
        if (lease := self._read_lease()) is None or self._is_a_copy(lease):
            return None
        facts = lease.facts
        if all(facts.get(key) == value for key, value in _place().items()):
            return _holder(lease), _start_time(facts["pid"]) in (facts["started"], "")
        return _holder(lease), time.time() - lease.touched / 1e9 < SILENCE_SECONDS

    def release(self) -> None:
        self._released.set()
        if self._heartbeat:
            self._heartbeat.join()
        with suppress(OSError):  # a lease that stays behind expires
            if self._is_ours(self._read_lease()):
                self._lease_path.unlink()
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
        self._descriptor = self._lease = self._heartbeat = None
        for key in [key for key, lock in _held.items() if lock is self]:
            del _held[key]

    def _taken(self, holder: str) -> Taken:
        return Taken(f"another job ({holder}) is writing to {self._folder}", holder)

    def _lock(self) -> bool:
        """False where the file system has no locks."""
        self._descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return False
            signed = os.pread(self._descriptor, 512, 0).decode(errors="replace").strip()
            raise self._taken(signed or _holder(self._read_lease())) from None
        return True

    def _read_lease(self) -> _Lease | None:
        try:
            with self._lease_path.open("rb") as file:  # NFS may answer a bare stat from its cache
                status = os.fstat(file.fileno())
                return _Lease(status.st_ino, file.read(), status.st_mtime_ns)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return None
            raise

    def _is_ours(self, found: _Lease | None) -> bool:
        return found is not None and self._lease is not None and found[:2] == self._lease[:2]

    def _take_lease(self, is_locked: bool) -> None:
        is_contested = False
        while not self._create_lease(is_locked):
            is_contested = True
            found = self._read_lease()
            if found is None:
                time.sleep(POLL_SECONDS)
            elif self._is_alive(found, is_locked):
                raise self._taken(_holder(self._read_lease() or found))
            elif self._read_lease() == found:
                self._lease_path.unlink(missing_ok=True)
        if is_contested:
            time.sleep(POLL_SECONDS)  # a rival that waited beside us may have removed ours for the old one
            if not self._is_ours(found := self._read_lease()):
                raise self._taken(_holder(found))

    def _create_lease(self, is_locked: bool) -> bool:
        try:
            descriptor = os.open(self._lease_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            return False
        facts = _place() | {"holder": _this_process(), "pid": os.getpid(), "started": _start_time(os.getpid())}
        facts |= {"locked": is_locked, "path": str(self._lease_path.resolve()), "inode": os.fstat(descriptor).st_ino}
        content = json.dumps(facts).encode()
        with _unless_disk_is_full(), open(descriptor, "wb") as file:  # an empty lease still has a heartbeat
            file.write(content)
        if (found := self._read_lease()) and content.startswith(found.content):
            self._lease = found
        return self._lease is not None

    def _is_a_copy(self, lease: _Lease) -> bool:
        """Whether it was copied along with the folder.

        Either may differ alone: a folder can be mounted in two places, and FUSE numbers inodes on each node.
        """
        facts = lease.facts
        return (
            bool(facts) and facts.get("inode") != lease.inode and facts.get("path") != str(self._lease_path.resolve())
        )

    def _is_alive(self, lease: _Lease, is_locked: bool) -> bool:
        facts, here = lease.facts, _place()
        if self._is_a_copy(lease):
            return False
        if facts.get("machine") == here["machine"]:
            if facts["pids"] == here["pids"]:
                return _start_time(facts["pid"]) in (facts["started"], "")
            if facts["locked"] and is_locked:
                return False
        # Clocks differ between machines, so only a change counts.
        deadline = time.monotonic() + SILENCE_SECONDS
        while (found := self._read_lease()) == lease and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return found not in (lease, None)

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # the next may work
                if self._is_ours(self._read_lease()):
                    os.utime(self._lease_path)


def _holder(lease: _Lease | None) -> str:
    return (lease.facts if lease else {}).get("holder", "an unknown process")
