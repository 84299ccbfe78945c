"""What counts as training time, and when Python's garbage collector runs."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

#: The young generations are collected every so many steps, and all of them every so many.
YOUNG_EVERY, FULL_EVERY = 50, 1000


class Stopwatch:
    """Times everything in the training loop but the blocks that it is paused for, such as validation."""

    def __init__(self) -> None:
        self._started = time.perf_counter()

    def lap(self) -> float:
        """Return the seconds since the last call."""
        before, self._started = self._started, time.perf_counter()
        return self._started - before

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused_at = time.perf_counter()
        yield
        self._started += time.perf_counter() - paused_at


class GarbageCollector:
    """Collects at the same steps on all ranks.

    Left to itself, Python pauses each rank at another step, and every pause holds up all the ranks.
    """

    def __init__(self) -> None:
        self._was_automatic = gc.isenabled()

    def after_step(self, step: int) -> None:
        """Automatic collection stops only here, since the first step compiles and so makes much garbage."""
        gc.disable()
        if step % YOUNG_EVERY == 0:
            gc.collect(2 if step % FULL_EVERY == 0 else 1)

    def release(self) -> None:
        """Hand the collector back to Python until the next `after_step`."""
        if self._was_automatic:
            gc.enable()
