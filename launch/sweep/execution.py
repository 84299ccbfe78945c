"""Runs what is left of a sweep, on this machine or on Slurm."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch

from ...analysis.experiments.records import essentials, read_recipe
from ...analysis.table import Table
from ...data.dataset import short_count
from ...model.config import ModelConfig
from ...model.cost import flops_per_token, parameter_count
from ...model.storage.checkpoint import Checkpoint, checkpoints_in
from ...settings import require
from ...train.distributed.signals import stop_requests
from ...train.dotted_keys import described, differences
from ...train.folder import RunFolder
from ...train.history import names_its_parent
from ...train.monitoring.reporting import say
from ..local import child_command, reaping
from ..slurm import submit as slurm
from ..status import SWEEP_LOG
from .planner import PlannedRun, Shards


def saved_step(run: PlannedRun) -> int:
    return max(checkpoints_in(RunFolder(str(run.recipe.run.dir)).checkpoints), default=0)


def is_finished(run: PlannedRun) -> bool:
    is_at_end = saved_step(run) >= run.recipe.train.last_step
    return is_at_end and RunFolder(str(run.recipe.run.dir)).about().get("unscored") is None


def _changes(run: PlannedRun) -> list[str]:
    """The shards are judged by their content, so that they may move. A model to start from brings its architecture."""
    recipe, folder = run.recipe, RunFolder(str(run.recipe.run.dir))
    everything = differences(read_recipe(folder), recipe.settings())
    found = essentials(everything)
    if saved := checkpoints_in(folder.checkpoints):
        if names_its_parent(recipe, Checkpoint(saved[max(saved)])):
            found.pop("train.init_from", None)
        if not is_finished(run):  # a run is given the file's keys as overrides, and would prune by them
            found |= {key: everything[key] for key in everything.keys() - run.typed if key.startswith("checkpoint.")}
    settled = ("model.vocab_size", "train.data_offset", *(["model."] if recipe.train.init_from else []))
    kept = (
        key for key in found if not key.startswith("data.") and (recipe.is_stated(key) or not key.startswith(settled))
    )
    return described({key: found[key] for key in kept})


def has_diverged(run: PlannedRun) -> bool:
    return bool(RunFolder(str(run.recipe.run.dir)).about().get("failure")) and not _changes(run)


def has_ended(run: PlannedRun) -> bool:
    return is_finished(run) or has_diverged(run)


def refuse_changed(run: PlannedRun, shards: Shards) -> None:
    """A run made under other settings, or on other text, must not pass for the one that is asked for."""
    folder = RunFolder(str(run.recipe.run.dir))
    if not (saved := checkpoints_in(folder.checkpoints)):
        return
    changes = _changes(run)
    was = Checkpoint(saved[max(saved)]).manifest.data | {"held-out text": folder.about().get("held_out")}
    data = shards.training | {"run.seed": str(run.recipe.run.seed), "held-out text": shards.held_out}
    changes += [f"{key} changed" for key in was | data if was.get(key) != data.get(key)]
    require(
        not changes,
        f"{folder.path} was trained with other settings: {'; '.join(changes)}. Undo that, or choose another run.dir",
    )


def plan_table(runs: list[PlannedRun], models: list[ModelConfig]) -> Table:
    rows, total = [], 0.0
    costs: dict[str, tuple[int, float]] = {}
    for run, model in zip(runs, models, strict=True):
        recipe = run.recipe
        tokens = recipe.train.steps * recipe.tokens_a_step
        if (key := repr((model, recipe.data.seq_len))) not in costs:  # Counting builds the model, which is slow.
            costs[key] = parameter_count(model), flops_per_token(model, recipe.data.seq_len).total
        parameters, token_flops = costs[key]
        total += (flops := tokens * token_flops)
        layers = f"{model.encoder_layers}/{model.concept_layers}/{model.decoder_layers}"
        sizes = short_count(parameters), short_count(tokens), f"{flops:.3g}"
        state = (
            "finished"
            if saved_step(run) >= recipe.train.steps and is_finished(run)
            else f"step {saved_step(run):,} of {recipe.train.steps:,}"
        )
        state = "diverged" if has_diverged(run) else state
        rows.append([run.entry.folder, layers, *sizes, f"{recipe.optim.lr:g}", state])
    header = ["run", "layers", "parameters", "tokens", "FLOPs", "lr", "state"]
    return Table(f"{len(runs)} runs, {total:.3g} FLOPs in all", header, rows)


def submit_all(runs: list[PlannedRun]) -> None:
    for run in runs:
        if slurm.is_queued(run.recipe):
            say(f"{run.entry.folder} is in the queue already.")
        else:
            say(f"{run.entry.folder} is job {slurm.submit(run.recipe)}.")


def _start(run: PlannedRun, worker: dict[str, str] | None) -> subprocess.Popen[bytes]:
    """Each run has a process of its own, so that one that fails or fills a GPU leaves the others unharmed."""
    command = child_command(["train", *run.arguments])
    if worker is None:
        return subprocess.Popen(command)
    folder = Path(str(run.recipe.run.dir))
    folder.mkdir(exist_ok=True)
    with (folder / SWEEP_LOG).open("ab") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | worker)


def threads_a_run(jobs: int) -> int:
    """Return the threads that each run gets on this machine, when so many train at once."""
    if jobs == 1 or os.environ.get("OMP_NUM_THREADS"):
        return torch.get_num_threads()
    return max((os.cpu_count() or 1) // jobs, 1)


def run_here(runs: list[PlannedRun], jobs: int) -> list[PlannedRun]:
    return run_on(runs, [None] if jobs == 1 else [{"OMP_NUM_THREADS": str(threads_a_run(jobs))}] * jobs)


def run_on(
    runs: list[PlannedRun],
    workers: Sequence[dict[str, str] | None],
    admits: Callable[[PlannedRun], bool] | None = None,
    watch: Callable[[Collection[PlannedRun]], None] = lambda running: None,
) -> list[PlannedRun]:
    """Returns the runs that are still unfinished. On a signal, the running ones save and no more start.

    A worker is the variables of its process, or None for one that prints to the terminal. `admits` is asked as each
    run's turn comes, and one that it refuses is dropped. `watch` is told the running ones many times a second.
    """
    waiting, free, dropped = list(enumerate(runs, 1)), list(workers), set()
    running: dict[subprocess.Popen[bytes], tuple[PlannedRun, dict[str, str] | None]] = {}
    with stop_requests() as stop, reaping(running):
        while (waiting or running) and not stop.is_set():
            watch([run for run, _ in running.values()])
            if waiting and free:
                number, run = waiting.pop(0)
                if admits is None or admits(run):
                    say(f"{'Starting' if admits else f'[{number}/{len(runs)}]'} {run.entry.folder}")
                    running[_start(run, free[0])] = run, free[0]
                    del free[0]
                else:
                    dropped.add(run.entry.folder)
                continue
            time.sleep(0.1)
            for process in [each for each in running if each.poll() is not None]:
                run, worker = running.pop(process)
                free.append(worker)
                if process.returncode:
                    where = "" if worker is None else f"; see {Path(str(run.recipe.run.dir), SWEEP_LOG)}"
                    say(f"{run.entry.folder} failed with exit status {process.returncode}{where}")
        for process in running:
            process.send_signal(signal.SIGTERM)
        for process in running:
            process.wait()
    return [run for run in runs if not has_ended(run) and run.entry.folder not in dropped]
