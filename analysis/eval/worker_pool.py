"""Evaluation on several ranks. The first reads the data and keeps the score; each has a whole copy of the model.

The batches are made before they are dealt out, so results do not depend on the number of ranks.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from ...errors import InputError
from ...model.network import LanguageModel
from ...train.out_of_memory import describe_out_of_memory

if TYPE_CHECKING:
    from ...train.distributed.ranks import Ranks

T = TypeVar("T")
#: Work on one batch. It travels between ranks, so it is a `partial` of a module's function.
Job = Callable[[LanguageModel], T]
#: Ranks wait for each other after this many batches each.
ROUND = 8


class WorkerPool:
    def __init__(
        self, model: LanguageModel, ranks: "Ranks | None" = None, between_batches: Callable[[], None] = lambda: None
    ) -> None:
        self.between_batches = between_batches
        self.model, self.ranks = model, ranks if ranks is not None and ranks.world > 1 else None

    def lead(self, plan: Callable[[], T]) -> T | None:
        """The first rank runs `plan` and returns its result. The others do their share of each `map` in it."""
        if self.ranks is None:
            return plan()
        with self.ranks.together():
            if not self.ranks.is_leader:
                while self._round([]):
                    pass
                return None
            try:
                result = plan()
            except (InputError, OSError):
                self._round([])
                raise
            self._round([])
            return result

    def map(self, jobs: Iterable[Job[T]], label: str, total: int | None = None) -> Iterator[T]:
        console = Console(stderr=True)
        title = "".join(each for each in label if each.isprintable()).replace("[", r"\[")
        yield from track(
            self._map(iter(jobs)), title, total, console=console, transient=True, disable=not sys.stderr.isatty()
        )

    def _map(self, jobs: Iterator[Job[T]]) -> Iterator[T]:
        while some := list(islice(jobs, ROUND * self.ranks.world if self.ranks else 1)):
            for result in self._round(some) if self.ranks else map(self._work, some):
                if isinstance(result, InputError):
                    raise result
                yield result

    def _round(self, jobs: list[Job[Any]]) -> list[Any]:
        """No jobs from the first rank dismiss the others."""
        assert self.ranks is not None
        given, world = self.ranks.from_leader(lambda: jobs), self.ranks.world
        shares = self.ranks.gather([self._work(job) for job in given[self.ranks.rank :: world]])
        return [shares[place % world][place // world] for place in range(len(given))]

    def _work(self, job: Job[T]) -> T | InputError:
        try:
            self.between_batches()
            with torch.no_grad():
                return job(self.model)
        except InputError as error:
            return error
        except Exception as error:  # the other ranks would wait for this one
            if describe_out_of_memory(error):
                device = "GPU" if isinstance(error, torch.OutOfMemoryError) else "CPU"
                return InputError(f"the {device} ran out of memory: lower --batch-tokens")
            if self.ranks is None:
                raise
            return InputError(f"rank {self.ranks.rank} failed with {error!r}")
