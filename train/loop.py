"""The one training loop."""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import partial
from threading import Event
from typing import Any, NamedTuple

import torch.distributed as dist

from ..errors import InputError
from ..kernels.backend import using_kernels
from ..model.user_code import load_parts
from ..settings import require
from . import benchmark_progress
from .caller import preserving_caller
from .config import is_due
from .distributed.logs import logging_as
from .distributed.lookahead import Lookahead
from .distributed.ranks import Ranks, join_ranks
from .distributed.signals import stop_requests
from .folder import RunFolder
from .micro_batches import batches_from
from .monitoring.pacing import GarbageCollector, Stopwatch
from .monitoring.profiling import StepProfiler
from .monitoring.reporting import Reporter, say
from .out_of_memory import TRAINING_ADVICE, describe_out_of_memory, explaining_out_of_memory, require_host_memory
from .recipe import TrainRecipe
from .start import Start, find_start, refuse_branch_in_place
from .trainer import Trainer

#: So many non-finite steps in a row end the run, as it is learning nothing.
MOST_NON_FINITE_STEPS = 20


class Outcome(NamedTuple):
    step: int
    #: Whether the run has reached `train.steps`, with no benchmark left to score.
    is_finished: bool


def train(recipe: TrainRecipe, most_steps: int | None = None) -> int:
    """Starts or resumes a run, and returns the step that it reached.

    This process is the only rank, or one of those of torchrun or of the program's own process group. It starts no
    others, which would lack whatever the calling script has set up.
    """
    return train_with_outcome(recipe, most_steps).step


def train_with_outcome(recipe: TrainRecipe, most_steps: int | None = None) -> Outcome:
    recipe.refresh()
    require(
        "RANK" in os.environ or dist.is_initialized() or recipe.ranks_asked_for == 1,
        f"launch.nproc is {recipe.ranks_asked_for}, but train() is one rank: start this script with torchrun",
    )
    recipe = replace(recipe, train=recipe.with_tokens_as_steps())
    load_parts(recipe.model)
    recipe.check()
    refuse_branch_in_place(recipe)
    # A branch may take parts from its parent.
    seeds_generators = bool(recipe.model.parts or recipe.train.trust_code or recipe.eval.has_benchmarks)
    with preserving_caller(seeds_generators), using_kernels(recipe.train.kernels):
        return _train(recipe, most_steps)


def _train(recipe: TrainRecipe, most_steps: int | None) -> Outcome:
    folder = RunFolder(str(recipe.run.dir))
    has_begun = Event()
    with explaining_out_of_memory(TRAINING_ADVICE), ExitStack() as stack:
        stop = stack.enter_context(stop_requests())
        ranks = stack.enter_context(join_ranks(recipe.train.shard_size, recipe.train.timeout_minutes))
        stack.enter_context(logging_as(ranks.rank))
        ranks.watchdog.hangs = folder.hangs
        tell: Callable[[str], None] = say if ranks.is_leader else lambda _: None
        with ranks.together():
            if ranks.is_leader:
                folder.claim()
                stack.callback(folder.lock.release)
                folder.describe()
                stack.push(partial(_note_error, folder, has_begun))
        run_id = ranks.from_leader(lambda: folder.about()["id"])
        with ranks.together():
            folder.check_is_shared(run_id)

        start = find_start(recipe, folder, ranks, tell)
        recipe, config = start.recipe, start.recipe.train
        last_step = min(config.last_step, start.step + (most_steps or config.steps))
        has_steps = start.step < last_step
        is_unscored = ranks.from_leader(
            partial(benchmark_progress.is_pending, folder, start.step, config.steps, recipe.eval.has_benchmarks)
        )
        if not has_steps:
            with ranks.together():
                if ranks.is_leader and start.step == config.steps and start.resumed:
                    _take_back_extension(folder, start)
            with ranks.together():
                require(not (failure := folder.about().get("failure")), str(failure))
            if not is_unscored:
                limit = "train.steps" if start.step >= config.steps else "train.stop_at"
                tell(f"{folder.path} is at step {start.step} already; raise {limit} to go on.")
                return Outcome(start.step, start.step >= config.steps)
            start = replace(start, optimizer=None)  # Scoring needs none, and its files may have been deleted.

        with ranks.together():
            _check_model_fits_host(start, ranks)
        trainer, reporter = Trainer(start, folder, ranks), None
        stack.callback(trainer.checkpoints.close)
        with ranks.together():
            if ranks.is_leader:
                folder.renew_id_if_copied()
                if has_steps:
                    trainer.announce(folder, start)
                if is_unscored:  # W&B has closed the row of this step, and would drop another with its number.
                    folder.count_repeated_steps(1)
                    folder.describe(error=None)
                has_begun.set()
                reporter = stack.enter_context(Reporter(recipe, folder, trainer.step, trainer.objective.names[0]))
        del start  # and with it the files that it has open
        profiler = StepProfiler(recipe.log.profile_at if ranks.is_leader else None, folder.path / "profile")
        stack.callback(profiler.close)
        collector = GarbageCollector()
        stack.callback(collector.release)

        if is_unscored:
            tell(f"Scoring step {trainer.step}, whose benchmarks were interrupted.")
            _score(trainer, stop, reporter)
        if has_steps:
            _run(trainer, last_step, stop, reporter, profiler, collector)
        return _conclude(trainer, stop, tell)


def _check_model_fits_host(start: Start, ranks: Ranks) -> None:
    """On a CPU, a trained parameter takes at least 12 bytes with its gradient and momentum, and a frozen one 2."""
    if ranks.device.type == "cpu":
        needed = sum(each.numel() * (12 if each.requires_grad else 2) for each in start.task.model.parameters())
        require_host_memory(needed * ranks.node_size / ranks.world)


def _conclude(trainer: Trainer, stop: Event, tell: Callable[[str], None]) -> Outcome:
    ranks, folder, steps = trainer.ranks, trainer.checkpoints.folder, trainer.recipe.train.steps
    # An adaptation's benchmarks follow its last step, and must not start after a request to stop.
    is_postponed = ranks.total(stop.is_set())[0] and trainer.step == steps and trainer.recipe.adapt.has_benchmarks
    with ranks.together():
        if is_postponed and ranks.is_leader:
            benchmark_progress.record(folder, trainer.step)
    is_unscored = ranks.from_leader(lambda: folder.about().get("unscored") is not None)
    is_finished = trainer.step == steps and not is_unscored
    tell(f"{'Finished' if is_finished else 'Paused'} at step {trainer.step} of {steps}; the run is in {folder.path}.")
    if is_unscored:
        tell("The benchmarks of this step are unfinished; the same command scores them.")
    return Outcome(trainer.step, is_finished)


def _note_error(folder: RunFolder, has_begun: Event, _: object, error: BaseException | None, __: object) -> None:
    """For `ncp status`. A command that is refused leaves a run that has saved as it was."""
    with suppress(InputError, OSError):
        if isinstance(error, Exception) and (has_begun.is_set() or not folder.about()["has_saved"]):
            folder.lock.check()
            text = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            folder.describe(error=describe_out_of_memory(error) or text)


def _take_back_extension(folder: RunFolder, start: Start) -> None:
    """One that failed before it saved must not cost the finished run its result."""
    if folder.last_row().get("step", 0) > start.step:
        folder.lock.sign()
        folder.renew_id_if_copied()
        folder.write_recipe(start.recipe.to_yaml())
        folder.forget_after(start.step)
        folder.describe(history=asdict(start.history), failure=None, error=None)


def _run(
    trainer: Trainer,
    last_step: int,
    stop: Event,
    reporter: Reporter | None,
    profiler: StepProfiler,
    collector: GarbageCollector,
) -> None:
    recipe, ranks = trainer.recipe, trainer.ranks
    first_step, watchdog = trainer.step + 1, ranks.watchdog
    with closing(batches_from(first_step, trainer.dataset, recipe, ranks)) as batches:
        stopwatch, ahead = Stopwatch(), Lookahead(trainer, batches, stop, last_step)
        ahead.send()
        stopping = ahead.receive().stopping
        while trainer.step < last_step and not stopping:
            watchdog.enter(f"step {trainer.step + 1}", slow=trainer.step + 1 == first_step)  # which compiles
            try:
                batch = ahead.next_batch()
            except InputError:  # the weights are sound, so keep the steps taken so far
                _save(trainer, wait=True)
                raise
            profiler.before(trainer.step + 1)
            measured = trainer.train_on(batch, ahead.send)
            stopping, saving, save_failed = ahead.receive()

            inspections, scores = trainer.measurements(), trainer.scores_are_due
            logs = is_due(trainer.step, recipe.log.every) or trainer.step == last_step or bool(inspections) or scores
            row = {name: value.item() for name, value in measured.items()} if logs else {}
            trainer.seconds += stopwatch.lap()  # what follows, up to the copy for a save, counts for the next step
            if logs:
                row = trainer.progress() | row
            if inspections or scores:
                collector.release()
            with stopwatch.paused():
                for inspect in inspections:
                    watchdog.enter(f"the validation of step {trainer.step}", slow=True)
                    row |= inspect()

            if reporter is not None:
                reporter.advance(trainer.step)
            if logs or save_failed:
                with ranks.together():
                    if row and reporter is not None:
                        reporter.record(row, is_whole=not scores)
                    trainer.checkpoints.raise_failure()
                _stop_if_diverged(trainer, row)
            if scores:
                with stopwatch.paused():
                    _score(trainer, stop, reporter)
            if logs or ranks.world == 1:  # where asking costs nothing, a late request need not wait a step
                stopping, saving = map(bool, ranks.total(stop.is_set(), trainer.checkpoints.is_due(trainer.step)))
            if stopping and reporter is not None:
                say(f"Asked to stop: saving step {trainer.step}.")
            if saving:
                _save(trainer, wait=False)
            collector.after_step(trainer.step)
    _save(trainer, wait=True)


def _score(trainer: Trainer, stop: Event, reporter: Reporter | None) -> None:
    """Run the benchmarks of the present step. It is marked and saved first, so that no interruption loses anything."""
    ranks, folder, was_cut_short = trainer.ranks, trainer.checkpoints.folder, Event()

    def is_stopping() -> bool:
        if stop.is_set():
            was_cut_short.set()
        return was_cut_short.is_set()

    ranks.from_leader(lambda: benchmark_progress.begin(folder, trainer.step))
    _save(trainer, wait=True)
    scores = trainer.scores(is_stopping)
    unscored = trainer.step if ranks.total(was_cut_short.is_set())[0] else None
    with ranks.together():
        if reporter is not None:
            reporter.add_scores({"step": trainer.step, "tokens": trainer.tokens, "seconds": trainer.seconds}, scores)
            benchmark_progress.record(folder, unscored)


def _stop_if_diverged(trainer: Trainer, row: dict[str, Any]) -> None:
    """A few bad steps are skipped. A run is no result if they go on, or if it ends in them."""
    streak, is_last = int(trainer.optimizer.guard.non_finite_streak), trainer.step == trainer.recipe.train.steps
    held_out = row.get(f"val/{trainer.objective.names[0]}", 0.0)
    if streak >= MOST_NON_FINITE_STEPS or (is_last and streak >= min(2, trainer.step)):
        cause = f"the loss or its gradient was not finite in the last {streak} steps up to {trainer.step}"
    elif not math.isfinite(held_out) and (streak or is_last):
        cause = f"the held-out loss of step {trainer.step} is not finite"
    else:
        return
    if not streak:  # the fault may lie in the held-out text alone
        _save(trainer, wait=True)
    failure = f"the run diverged: {cause}. Lower optim.lr, in a branch from an earlier checkpoint if there is one"
    with trainer.ranks.together():
        if trainer.ranks.is_leader:
            trainer.checkpoints.folder.describe(failure=failure)
        raise InputError(failure)


def _save(trainer: Trainer, wait: bool) -> None:
    trainer.ranks.watchdog.enter(f"the save of step {trainer.step}", slow=True)
    trainer.save()
    if wait:
        trainer.checkpoints.wait()
