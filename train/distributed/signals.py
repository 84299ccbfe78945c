"""Requests to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from threading import Event
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_is_a_command = Event()
#: The handlers that each active `stop_requests` has replaced, the outermost first.
_replaced: list[dict[signal.Signals, Any]] = []
_forking = threading.local()


def _block_before_fork() -> None:
    """Hold signals back during a fork, or one that reached the child at once would still meet our handler."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _replaced[0] if _replaced else [])


def _unblock_after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_in_child() -> None:
    """Give a forked child the earlier handlers. A pool ends its workers with SIGTERM, and ours would ignore that."""
    while _replaced:
        for number, handler in _replaced.pop().items():
            signal.signal(number, handler)
    _unblock_after_fork()


os.register_at_fork(before=_block_before_fork, after_in_parent=_unblock_after_fork, after_in_child=_reset_in_child)


def ignore_late_requests() -> None:
    """For a command, which ends once it has stopped.

    Ctrl-C reaches it twice, from the terminal and through its launcher, and a small run has saved before the second.
    """
    _is_a_command.set()


@contextmanager
def stop_requests() -> Iterator[Event]:
    """The event is set by a signal to this process. A second Ctrl-C ends the process at once.

    Only the main thread can handle signals, so on any other thread they stay with the program.
    """
    requested, earlier = Event(), count()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return

    def request(number: int, _: object) -> None:
        # One handler can interrupt another, and a nested `set` would wait for its own lock.
        if next(earlier) == 0:
            requested.set()
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    hang_up = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)  # nohup ignores it
    # A handler that native code installed shows as None and could not be put back, so it stays.
    previous = {each: handler for each in STOP_SIGNALS + hang_up if (handler := signal.getsignal(each)) is not None}
    _replaced.append(previous)
    try:
        for number in previous:
            signal.signal(number, request)
        yield requested
    finally:
        is_ending = _is_a_command.is_set() and requested.is_set()
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_IGN if is_ending and number != signal.SIGINT else handler)
        del _replaced[-1:]
