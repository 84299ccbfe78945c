"""Ends a job that has stopped making progress, and names the rank at fault.

Every rank reports to the job's store from a thread. The first and the last rank judge the reports, so that one
judge is left when a node freezes. Time is counted in ticks, so a job that is suspended as a whole loses none.
"""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from .post_mortem import log_error, stack_of, write_post_mortem

WRITER_THREAD = "checkpoint"
#: Slow phases may spend at least this long inside a single call, whatever the time-out of a step.
SLOW_MINUTES = 30.0
LONGEST_TICK_SECONDS = 5.0
EXIT_STATUS = 124
#: A verdict names at most this many ranks, and those print their stacks.
MOST_NAMED = 8
#: The key in the job's store under which a judge asks all ranks for their post-mortems.
HANG_KEY = "watchdog/hang"
_PACKAGE = str(Path(__file__).parents[2])


class Report(NamedTuple):
    host: str
    #: Rises as long as the process runs at all.
    beats: int
    #: Rises as long as its work goes on.
    moves: int
    #: How many it has entered. The rank that the others wait for has entered the fewest.
    collectives: int
    phase: str
    slow: bool
    place: str


def _place(frame: FrameType | None) -> str:
    """The innermost line of this package."""
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(_PACKAGE) and "site-packages" not in file.removeprefix(_PACKAGE):
            return f"{os.path.relpath(file, _PACKAGE)}:{frame.f_lineno}"
        frame = frame.f_back
    return "its own code"


def _named(ranks: list[int], reports: list[Report]) -> str:
    names = [f"rank {rank} on {reports[rank].host}" for rank in ranks[:MOST_NAMED]]
    return ", ".join(names) + (f" and {len(ranks) - MOST_NAMED} more" if len(ranks) > MOST_NAMED else "")


class Judge:
    """Takes the latest reports once a tick, and gives a verdict when the job has hung."""

    def __init__(self, ticks: float, slow_ticks: float) -> None:
        self.ticks, self.slow_ticks = ticks, slow_ticks
        self.before: list[Report] = []
        self.silent: dict[int, int] = {}
        self.still = 0
        #: The ranks that still answer, and that the last verdict found the others waiting for.
        self.behind: list[int] = []

    def verdict(self, reports: list[Report]) -> str | None:
        pairs, self.before = list(zip(self.before, reports, strict=False)), reports
        self.silent = {
            rank: self.silent.get(rank, 0) + 1 for rank, (old, new) in enumerate(pairs) if old.beats == new.beats
        }
        self.still = self.still + 1 if all(old.moves == new.moves for old, new in pairs) else 0
        if frozen := [rank for rank, ticks in self.silent.items() if ticks >= self.ticks]:
            # Its neighbours on a dead node may have had their last word a tick later.
            frozen = [rank for rank, ticks in self.silent.items() if ticks >= self.ticks / 2]
            if len(frozen) == len(reports):
                return f"{_named([0], reports)}, or the launcher that serves the job's store, stopped answering"
            return f"{_named(frozen, reports)} stopped answering in {reports[frozen[0]].phase}"
        is_slow = any(report.slow for report in reports)
        if self.still < (self.slow_ticks if is_slow else self.ticks) or max(self.silent.values(), default=0) > 2:
            return None
        fewest = min(report.collectives for report in reports)
        self.behind = behind = [rank for rank, report in enumerate(reports) if report.collectives == fewest]
        where = f"in {reports[behind[0]].phase}, at {reports[behind[0]].place}"
        if len(behind) == len(reports) > 1:
            return f"all ranks hang {where}, and none is behind the others: suspect a GPU, the network or the storage"
        return f"{_named(behind, reports)} hangs {where}"


class Watchdog:
    def __init__(self, minutes: float = 30) -> None:
        self.minutes, self.slow_minutes = minutes, max(minutes, SLOW_MINUTES)
        self.tick = min(60 * minutes / 10, LONGEST_TICK_SECONDS)
        #: The process groups whose collectives are counted.
        self.groups: list[Any] = []
        #: Each hang gets a folder in this one, with every rank's post-mortem.
        self.hangs: Path | None = None
        #: Once the job has hung: the name of that folder, and the ranks that print their stacks.
        self._hang: tuple[str, list[int]] | None = None
        self._post_mortem: threading.Thread | None = None
        self._phase, self._moves = ("the start", True), 0
        self._worker = threading.current_thread()
        self._position: list[tuple[int, int]] = []
        self._reports: list[Report] = []
        self._done = threading.Event()

    def enter(self, phase: str, slow: bool = False) -> None:
        """A phase must end within the time-out. A slow one may take any time, as long as some rank's code moves."""
        self._phase, self._moves = (phase, slow), self._moves + 1

    @contextmanager
    def watching(self, store: dist.Store, rank: int, world: int) -> Iterator[None]:
        judges = rank in (0, world - 1)
        # On a connection of its own, and apart from the judging: a call to a frozen store never returns.
        own = store.clone()  # type: ignore[attr-defined]
        threads = [threading.Thread(target=self._exchange, args=(own, rank, world, judges), daemon=True)]
        if judges:
            threads.append(threading.Thread(target=self._judge, args=(rank, 5 if rank else 0), daemon=True))
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._done.set()
            for thread in threads:
                thread.join(LONGEST_TICK_SECONDS)

    def _report(self, beats: int) -> Report:
        phase, slow = self._phase
        workers = [self._worker, *(each for each in threading.enumerate() if each.name.startswith(WRITER_THREAD))]
        frames = [frame for each in workers if (frame := sys._current_frames().get(each.ident or 0))]
        position = [(id(frame), frame.f_lasti) for frame in frames]
        if slow and position != self._position:
            self._moves += 1
        self._position = position
        collectives = 0
        for group in self.groups:
            with suppress(RuntimeError):  # a backend that does not count must not silence a healthy rank
                collectives += group._get_sequence_number_for_group()
        return Report(socket.gethostname(), beats, self._moves, collectives, phase, slow, _place(frames[0]))

    def _exchange(self, store: dist.Store, rank: int, world: int, judges: bool) -> None:
        keys, beats = [f"watchdog/{each}" for each in range(world)], 0
        with suppress(dist.DistError):  # the reports then stand still, which is a verdict too
            while beats == 0 or not self._done.wait(self.tick / 2):
                beats += 1
                store.set(keys[rank], json.dumps(self._report(beats)))
                if judges and (self._reports or store.check(keys)):
                    self._reports = [Report(*json.loads(each)) for each in store.multi_get(keys)]
                if self._hang is not None:
                    store.set(HANG_KEY, json.dumps(self._hang))
                elif store.check([HANG_KEY]):
                    self._start_post_mortem(rank, *json.loads(store.get(HANG_KEY)))

    def _start_post_mortem(self, rank: int, name: str, printing: list[int]) -> None:
        """It runs in a thread of its own, as it may hang too if the storage or the GPU is at fault."""

        def leave() -> None:
            if rank in printing:
                log_error(stack_of(self._worker), rank)
            if self.hangs is not None:
                write_post_mortem(self.hangs / name, rank)

        self._post_mortem = threading.Thread(target=leave, daemon=True)
        self._post_mortem.start()
        self._hang = name, printing

    def _judge(self, rank: int, delay: int) -> None:
        """The second judge has a delay in ticks, so that the verdict is usually given once."""
        judge = Judge(60 * self.minutes / self.tick + delay, 60 * self.slow_minutes / self.tick + delay)
        while not self._done.wait(self.tick):
            if self._reports and (verdict := judge.verdict(self._reports)):
                if self._hang is None:
                    self._start_post_mortem(rank, time.strftime("%Y%m%d-%H%M%S"), judge.behind[:MOST_NAMED])
                assert self._hang is not None and self._post_mortem is not None
                time.sleep(3 * self.tick)  # for the other ranks to hear of it, and to write theirs
                self._post_mortem.join(LONGEST_TICK_SECONDS)
                where = f". The ranks' stacks are in {self.hangs / self._hang[0]}" if self.hangs else ""
                log_error(f"error: timed out: {verdict} (train.timeout_minutes={self.minutes:g}){where}", rank)
                os._exit(EXIT_STATUS)  # the main thread cannot be woken from a collective
