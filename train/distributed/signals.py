"""Requests to save and stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from threading import Event

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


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
        for number, handler in previous.items():
            signal.signal(number, handler)
