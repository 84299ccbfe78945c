"""Runs a command's ranks on this machine, in the environment that torchrun would give them.

torchrun itself kills its workers 30 s after a signal, in the middle of a large save, and ends in a traceback.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ..train.distributed.signals import stop_requests
from .config import LaunchConfig

#: After one rank has ended in a message or a crash, the others have this long to end by themselves.
MESSAGE_SECONDS, CRASH_SECONDS = 60, 5


def is_worker() -> bool:
    return "RANK" in os.environ


def ranks_here(config: LaunchConfig) -> int:
    from ..train.distributed.node import usable_gpus

    gpus = usable_gpus()
    return config.nproc or gpus or config.cpu_nproc


def die_with(launcher: int) -> None:
    """A rank that outlived its launcher would keep its GPU and the run folder's lock."""

    def follow() -> None:
        while os.getppid() == launcher:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=follow, name="launcher", daemon=True).start()


def child_command(arguments: Sequence[str]) -> list[str]:
    """Return the command line of `ncp ARGUMENTS` as a child that ends when this process does, even after SIGKILL."""
    # `python -m` imports from the working directory, which may be someone else's run, unless it is given -P.
    options = [] if {"", os.getcwd()} & set(sys.path) else ["-P"]
    return [sys.executable, *options, "-m", "ncp.launch.local", str(os.getpid()), *arguments]


@contextmanager
def reaping(children: Iterable[subprocess.Popen[bytes]]) -> Iterator[None]:
    """However the block ends, kill the children that are in this collection by then, and wait for them."""
    try:
        yield
    finally:
        for child in children:
            child.kill()
            child.wait()


def become_ranks(config: LaunchConfig, arguments: list[str]) -> None:
    """Returns if this process is a rank, or the only one. Otherwise it runs them, and exits as they do."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with(os.getppid())
    if not is_worker() and (count := ranks_here(config)) > 1:
        sys.exit(run_ranks(count, arguments))


def run_ranks(count: int, arguments: list[str]) -> int:
    """Runs `ncp ARGUMENTS` on each rank, and returns the exit status."""
    import torch
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    defaults = {
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1)),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # the loopback
    }
    job = {"MASTER_ADDR": address, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared = defaults | dict(os.environ) | job | {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    command = child_command(arguments)
    workers: list[subprocess.Popen[bytes]] = []
    with stop_requests() as stop, reaping(workers):
        for rank in map(str, range(count)):
            workers.append(subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}))
        return _supervise(workers, stop)


def _supervise(workers: list[subprocess.Popen[bytes]], stop: threading.Event) -> int:
    """Passes a request to stop on, and then waits for as long as the ranks need."""
    passed_on = False
    while not any(statuses := [worker.poll() for worker in workers]):
        if None not in statuses:
            return 0
        if stop.is_set() and not passed_on:
            passed_on = True
            for worker in workers:
                worker.terminate()
        time.sleep(0.05)

    # A rank that was killed is the cause, and the errors of the others follow from it.
    status, rank = min((status, rank) for rank, status in enumerate(statuses) if status)
    if status < 0:
        if not stop.is_set():
            print(f"error: rank {rank} was ended by signal {-status} ({signal.strsignal(-status)})", file=sys.stderr)
        return 128 - status
    deadline = time.monotonic() + (MESSAGE_SECONDS if status == 2 else CRASH_SECONDS)
    while time.monotonic() < deadline and any(worker.poll() is None for worker in workers):
        time.sleep(0.05)
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback from each rank
    die_with(int(sys.argv.pop(1)))
    from .cli import main

    try:
        main()
    finally:  # a request that comes just after the last step must not spoil the exit status
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
