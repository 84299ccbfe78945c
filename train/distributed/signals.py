"""Requests to save and stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from threading import Event

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_is_a_command = Event()


def ignore_late_requests() -> None:
    """For a command, which ends once it has stopped.

    Ctrl-C reaches it twice, from the terminal and through its launcher, and a small run has saved before the second.
    """
    _is_a_command.set()


@contextmanager
def stop_requests() -> Iterator[Event]:
    """The event is set by a signal to this process. A second Ctrl-C ends the process at once."""
    requested, earlier = Event(), count()

    def request(number: int, _: object) -> None:
        # One handler can interrupt another, and a nested `set` would wait for its own lock.
        if next(earlier) == 0:
            requested.set()
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    hang_up = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)  # nohup ignores it
    previous = {number: signal.signal(number, request) for number in STOP_SIGNALS + hang_up}
    try:
        yield requested
    finally:
        is_ending = _is_a_command.is_set() and requested.is_set()
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_IGN if is_ending and number != signal.SIGINT else handler)
