"""Keeps the runs of a sweep on CPUs alike: compiling changes a run's speed, and may change its precision."""

from dataclasses import replace

from ...model.storage.checkpoint import Checkpoint, checkpoints_in
from ...train.distributed.tuning import compiling_pays
from ...train.folder import RunFolder
from .planner import PlannedRun


def _would_compile(run: PlannedRun, threads: int) -> bool:
    saved = checkpoints_in(RunFolder(str(run.recipe.run.dir)).checkpoints)
    return Checkpoint(saved[max(saved)]).manifest.compiled if saved else compiling_pays(run.recipe, threads)


def compiled_alike(runs: list[PlannedRun], threads: int) -> list[PlannedRun]:
    """Turn compilation off for all the runs that leave it to the rule, unless all of them would be compiled."""
    if len({_would_compile(run, threads) for run in runs if run.recipe.train.compile is None}) < 2:
        return runs

    def uncompiled(run: PlannedRun) -> PlannedRun:
        recipe = replace(run.recipe, train=replace(run.recipe.train, compile=False))
        return replace(run, recipe=recipe, arguments=[*run.arguments, "train.compile=false"])

    return [uncompiled(run) if run.recipe.train.compile is None else run for run in runs]
