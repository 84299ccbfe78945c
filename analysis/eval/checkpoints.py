"""Scores each checkpoint that a run has kept, into the run's metrics."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from ...model.storage.checkpoint import Checkpoint, checkpoints_in
from ...settings import require
from ...train.distributed.ranks import Ranks
from ...train.folder import RunFolder
from ...train.recipe import TrainRecipe
from .during_training import as_metrics
from .evaluation import Request, evaluate

#: These would give scores that do not compare with those of training, under the same keys.
FIXED = "out", "shots", "context", "seed", "tokenizer"


def score_checkpoints(request: Request, ranks: Ranks | None = None) -> dict[int, dict[str, float]] | None:
    """By step. With `ranks`, every rank calls it, and the first alone gets the result."""
    folder, is_leader = RunFolder(Path(request.model).expanduser()), ranks is None or ranks.is_leader
    with ExitStack() as stack:

        def begin() -> tuple[Request, list[Path]]:
            for name in FIXED:
                require(
                    getattr(request, name) == getattr(Request(""), name), f"--checkpoints does not go with --{name}"
                )
            require(folder.about(), f"--checkpoints needs a run folder, and {folder.path} is none")
            folder.claim("score its checkpoints when it has stopped, or let it do so with eval.suites")
            stack.callback(folder.lock.release)
            saved = list(checkpoints_in(folder.checkpoints).values())
            require(saved, f"{folder.path} has no checkpoint yet")
            return _with_the_runs_benchmarks(request, Checkpoint(saved[-1])), saved

        asked, saved = ranks.from_leader(begin) if ranks else begin()
        found = {}
        for path in saved:
            gc.collect()  # the model before this one
            torch.cuda.empty_cache()
            if (results := evaluate(replace(asked, model=path, keeps_samples=False), ranks)) is not None:
                manifest = Checkpoint(path).manifest
                found[manifest.step] = as_metrics(results, asked.limit)
                tokens = manifest.tokens or manifest.step * TrainRecipe.from_sections(manifest.recipe).tokens_a_step
                folder.add_to_row(
                    {"step": manifest.step, "tokens": tokens, "seconds": manifest.seconds}, found[manifest.step]
                )
    return found if is_leader else None


def _with_the_runs_benchmarks(request: Request, newest: Checkpoint) -> Request:
    own = TrainRecipe.from_sections(newest.manifest.recipe).eval.located(newest.locate)
    if request.suites or request.tasks or request.shards or request.texts or not own.has_benchmarks:
        return request
    return replace(request, suites=own.suites, tasks=own.tasks, limit=request.limit or own.limit)
