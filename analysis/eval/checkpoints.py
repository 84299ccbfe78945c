"""Scores each checkpoint that a run has kept, into the run's metrics."""

import gc
import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from ...model.storage.checkpoint import Checkpoint, checkpoints_in
from ...model.storage.loading import placement
from ...settings import require
from ...train.distributed.ranks import Ranks
from ...train.folder import RunFolder
from ...train.monitoring.reporting import say
from ...train.recipe import TrainRecipe
from .during_training import as_metrics
from .evaluation import Request, evaluate
from .task_loading import refuse_untrusted_files

#: These would give scores that do not compare with those of training, under the same keys.
FIXED = "out", "shots", "context", "seed", "tokenizer"
#: Scores within this relative distance differ only by rounding.
SAME_SCORE = 1e-3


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
        found, suffix = {}, _precision_suffix(request, ranks)
        for path in saved:
            gc.collect()  # the model before this one
            torch.cuda.empty_cache()
            if (results := evaluate(replace(asked, model=path, keeps_samples=False), ranks)) is not None:
                manifest = Checkpoint(path).manifest
                found[manifest.step] = scores = {
                    key + suffix: score for key, score in as_metrics(results, asked.limit).items()
                }
                tokens = manifest.tokens or manifest.step * TrainRecipe.from_sections(manifest.recipe).tokens_a_step
                row = folder.add_to_row({"step": manifest.step, "tokens": tokens, "seconds": manifest.seconds}, scores)
                for key, score in scores.items():
                    if row[key] is not None and not math.isclose(row[key], score, rel_tol=SAME_SCORE):
                        say(f"Step {manifest.step} keeps its {key} of {row[key]:.4f}; now it was {score:.4f}.")
    return found if is_leader else None


def _precision_suffix(request: Request, ranks: Ranks | None) -> str:
    """Return the ending of the keys of scores in another precision than the device's default, such as `@bf16`."""
    device = ranks.device if ranks else None
    return "" if placement(device, request.precision) == placement(device, None) else f"@{request.precision}"


def _with_the_runs_benchmarks(request: Request, newest: Checkpoint) -> Request:
    own = TrainRecipe.from_sections(newest.manifest.recipe).eval.located(newest.locate)
    if request.suites or request.tasks or request.shards or request.texts or not own.has_benchmarks:
        return request
    refuse_untrusted_files(own.suites, own.tasks, request.trust_code)
    return replace(request, suites=own.suites, tasks=own.tasks, limit=request.limit or own.limit)
