"""All that the ranks must agree on between two steps, in one message that none of them waits for.

It leaves before a step's last micro-batch, and is read when the host has done that and the optimiser's work.
"""

from collections.abc import Iterator
from threading import Event
from typing import NamedTuple

from ...data.dataset import Batch
from ...errors import InputError
from ..micro_batches import Split
from ..trainer import Trainer


class Agreed(NamedTuple):
    stopping: bool
    saving: bool
    save_failed: bool


class Lookahead:
    def __init__(self, trainer: Trainer, batches: Iterator[Batch], stop: Event, last_step: int) -> None:
        self.trainer, self.batches, self.stop, self.last_step = trainer, batches, stop, last_step

    def send(self) -> None:
        """Reads the next step's batch, as each rank's loss is divided by the counts of all."""
        trainer, checkpoints = self.trainer, self.trainer.checkpoints
        stopping = self.stop.is_set()
        self.failure: Exception | None = None
        self.batch = Split([], [0.0] * len(trainer.objective.names), trainer.masks.counts(None))
        try:
            if trainer.step < self.last_step and not stopping:
                self.batch = trainer.own_part(next(self.batches))
        except (InputError, OSError) as error:
            self.failure = error
        flags = stopping, checkpoints.is_due(trainer.step), checkpoints.has_failed()
        self.totals = trainer.ranks.start_total(
            *flags, self.failure is not None, *self.batch.counts, *self.batch.masked
        )

    def receive(self) -> Agreed:
        stopping, saving, save_failed, self.failures, *counts = self.totals()
        self.batch = self.batch.among(counts)
        return Agreed(stopping > 0, saving > 0, save_failed > 0)

    def next_batch(self) -> Split:
        """Raises on all ranks if any could not read its part."""
        if self.failures:
            with self.trainer.ranks.together():
                if self.failure is not None:
                    raise self.failure
        return self.batch
