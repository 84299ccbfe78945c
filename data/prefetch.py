"""Reading ahead on threads that never keep the process alive."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_JOIN_SECONDS = 1.0
_worker = threading.local()


def pause(seconds: float) -> bool:
    """Sleep, but wake and return False if this thread's results are no longer wanted."""
    return not getattr(_worker, "closed", threading.Event()).wait(seconds)


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int, most_ahead: int = 0
) -> Generator[Result, None, None]:
    """`map`, computed up to `ahead` items early. An error is raised when its item's turn comes.

    Each later result that is not ready when it is wanted adds one to `ahead`, up to `most_ahead`.
    ThreadPoolExecutor would do, but that it joins its threads at exit, so that a stalled read hangs the job.
    """
    jobs: queue.SimpleQueue[tuple[Item, Future[Result]] | None] = queue.SimpleQueue()
    closed = threading.Event()

    def work() -> None:
        _worker.closed = closed
        while (job := jobs.get()) and not closed.is_set():
            item, future = job
            try:
                future.set_result(function(item))
            except Exception as error:
                future.set_exception(error)

    workers: list[threading.Thread] = []
    pending: deque[Future[Result]] = deque()
    try:
        # The first results are all asked for at once, so waiting for those says nothing.
        for number, item in enumerate(items, -2 * ahead):
            pending.append(Future())
            jobs.put((item, pending[-1]))
            if len(workers) < threads:
                workers.append(threading.Thread(target=work, name="ncp-data", daemon=True))
                workers[-1].start()
            if len(pending) > ahead:
                if number > 0 and ahead < most_ahead and not pending[0].done():
                    ahead += 1
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        closed.set()
        for _ in workers:
            jobs.put(None)
        deadline = time.monotonic() + _JOIN_SECONDS
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join(max(0.0, deadline - time.monotonic()))
