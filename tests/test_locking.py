"""The folder lock, against holders in other processes that pose as other nodes and other file systems."""

import errno
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from ncp import locking
from ncp.data.tokenize.writer import claim
from ncp.errors import InputError
from ncp.locking import FolderLock, Taken

HOLDER = """
import fcntl, pathlib, socket, sys
from ncp import locking
folder, name, host, locks = sys.argv[1:]
socket.gethostname, locking.HEARTBEAT_SECONDS = lambda: host, 0.02
if locks == "False":
    fcntl.lockf = lambda *_: None
lock = locking.FolderLock(pathlib.Path(folder), name)
lock.acquire()
lock.sign()
print("held", flush=True)
input()
try:
    lock.check()
except locking.InputError as error:
    print(error)
lock.release()
"""
LEASELESS_HOLDER = """
import fcntl, sys
file = open(sys.argv[1] + "/run.lock", "a+")
fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
print("process 12 on node3", file=file, flush=True)
print("held", flush=True)
input()
"""
HERE = socket.gethostname()


@pytest.fixture(autouse=True)
def endless_patience(monkeypatch):
    """Whatever must not wait for a lease to expire would hang."""
    monkeypatch.setattr(locking, "SILENCE_SECONDS", 1e9)
    monkeypatch.setattr(locking, "POLL_SECONDS", 0.01)


@pytest.fixture
def hold(tmp_path):
    def hold(host=HERE, locks=True, code=HOLDER, name="run"):
        command = [sys.executable, "-c", code, tmp_path, name, host, str(locks)]
        holder = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(holder.kill)
        assert holder.stdout.readline() == "held\n"
        return holder

    with ExitStack() as stack:
        yield hold


@pytest.fixture
def lock(tmp_path):
    lock = FolderLock(tmp_path, "run")
    yield lock
    lock.release()


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def refusal(lock):
    with pytest.raises(Taken) as caught:
        lock.acquire()
    return caught.value.holder


@pytest.mark.parametrize("host", [HERE, "node3"])
@pytest.mark.parametrize("locks", ["working", "local", 524, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_second_job_is_kept_out_until_the_first_has_ended(hold, lock, tmp_path, monkeypatch, host, locks):
    holder = hold(host, locks == "working")
    if isinstance(locks, int):
        monkeypatch.setattr(fcntl, "lockf", failing(locks))
    assert refusal(lock) == f"process {holder.pid} on {host}"
    assert holder.communicate("\n")[0] == ""
    lock.acquire()
    lock.sign()
    lock.check()
    lock.release()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "run.lock": f"process {os.getpid()} on {HERE}\n"
    }


def test_a_holder_without_a_lease_keeps_us_out_and_is_named(hold, lock, tmp_path):
    hold(code=LEASELESS_HOLDER)
    assert refusal(lock) == "process 12 on node3"
    assert os.listdir(tmp_path) == ["run.lock"]


def test_a_refusal_in_the_holders_own_process_leaves_its_posix_lock(lock, tmp_path):
    lock.acquire()
    lock.sign()
    assert refusal(FolderLock(tmp_path, "run")) == f"process {os.getpid()} on {HERE}"
    rival = subprocess.run([sys.executable, "-c", LEASELESS_HOLDER, tmp_path], input=b"\n", capture_output=True)
    assert b"BlockingIOError" in rival.stderr


@pytest.mark.parametrize(
    ("locks", "changes"),
    [(True, {}), (False, {}), (False, {"pid": os.getppid()}), (True, {"pids": "of a container"})],
)
def test_a_dead_holder_on_this_machine_is_replaced_at_once(hold, lock, tmp_path, monkeypatch, locks, changes):
    holder = hold()
    holder.kill()
    os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
    lease = tmp_path / "run.lease"
    lease.write_text(json.dumps(json.loads(lease.read_text()) | changes))
    if not locks:
        monkeypatch.setattr(fcntl, "lockf", failing(524))
    lock.acquire()
    assert json.loads(lease.read_text())["pid"] == os.getpid()


def test_a_copy_of_a_held_folder_is_free(hold, tmp_path, tmp_path_factory):
    hold("node3")
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copies") / "run")
    lock = FolderLock(copy, "run")
    lock.acquire()
    lock.release()
    assert os.listdir(copy) == ["run.lock"]


def test_a_silent_holder_is_replaced_whatever_its_clock_and_learns_of_it(hold, lock, tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "SILENCE_SECONDS", 0.1)
    holder = hold("node3", locks=False)
    holder.send_signal(signal.SIGSTOP)
    os.waitpid(holder.pid, os.WUNTRACED)
    os.utime(tmp_path / "run.lease", (2**32, 2**32))
    lock.acquire()
    holder.send_signal(signal.SIGCONT)
    assert f"another job (process {os.getpid()} on {HERE}) took it over" in holder.communicate("\n")[0]
    lock.check()


@pytest.mark.parametrize("content", [b"", b'{"machine": "no', b"\0\0\xff", b"7"])
def test_a_damaged_lease_expires(lock, tmp_path, monkeypatch, content):
    monkeypatch.setattr(locking, "SILENCE_SECONDS", 0.1)
    (tmp_path / "run.lease").write_bytes(content)
    lock.acquire()
    assert json.loads((tmp_path / "run.lease").read_text())["pid"] == os.getpid()


def test_a_lease_that_cannot_be_filled_still_holds(lock, tmp_path, monkeypatch):
    def on_a_full_disk(descriptor, mode):
        os.close(descriptor)
        return open("/dev/full", mode)

    monkeypatch.setattr(locking, "open", on_a_full_disk, raising=False)
    monkeypatch.setattr(os, "pwrite", failing(errno.ENOSPC))
    lock.acquire()
    lock.sign()
    lock.check()
    assert (tmp_path / "run.lease").read_bytes() == b""
    lock.release()
    assert os.listdir(tmp_path) == ["run.lock"]


def test_an_error_names_the_path(lock, tmp_path):
    (tmp_path / "run.lease").mkdir()
    with pytest.raises(InputError, match=r"run\.lease: Is a directory"):
        lock.acquire()


def test_a_folder_of_shards_is_claimed_without_locks_and_left_clean(hold, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "lockf", failing(524))
    holder = hold(name=".tokenize")
    with pytest.raises(InputError, match=rf"another `ncp tokenize` \(process {holder.pid} "), claim(tmp_path):
        pass
    holder.kill()
    holder.wait()
    with claim(tmp_path):
        (tmp_path / "part-000000.npy").touch()
    assert os.listdir(tmp_path) == ["part-000000.npy"]
