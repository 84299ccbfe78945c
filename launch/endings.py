"""What follows a finished run. For adaptation: benchmarks on the base and the result, and a report of the change."""

import gc
import json
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..analysis.eval.adaptation import adaptation_report, adaptation_tables
from ..analysis.eval.evaluation import RESULTS_FILE, Request, evaluate
from ..analysis.eval.task_loading import choose
from ..data.shards.manifest import digest
from ..files import write_whole
from ..model.storage.checkpoint import Checkpoint
from ..model.storage.loading import context_length, open_base, open_model
from ..train import benchmark_progress
from ..train.adapt_config import AdaptConfig
from ..train.distributed.ranks import Ranks, join_ranks
from ..train.folder import RunFolder
from ..train.monitoring.reporting import say
from ..train.recipe import TrainRecipe
from ..train.tasks import task_class
from ..train.tasks.adaptation import Adaptation
from ..train.tasks.task import Task
from .config import Recipe
from .local import is_worker

REPORT_FILE, BENCHMARKS_FOLDER = "adaptation.json", "benchmarks"


def check_adaptation(recipe: Recipe) -> None:
    recipe.check_benchmarks(with_data=True, sections=["adapt"])


def report_adaptation(recipe: TrainRecipe) -> None:
    """Every rank calls it: they share the benchmarks, and Slurm ends a job soon after one of them has left."""
    folder, adapt = RunFolder(str(recipe.run.dir)), recipe.adapt
    with ExitStack() as stack:
        ranks = stack.enter_context(join_ranks(None, recipe.train.timeout_minutes)) if is_worker() else None
        is_leader = ranks is None or ranks.is_leader
        stored = open_model(folder.path)
        assert isinstance(stored, Checkpoint)
        with ranks.together() if ranks else nullcontext():
            if is_leader and adapt.has_benchmarks:  # Until they are scored, the run is neither free nor finished.
                folder.claim()
                stack.callback(folder.lock.release)
                benchmark_progress.record(folder, unscored=stored.step)
        scores = []
        try:
            if adapt.has_benchmarks:
                scores = [_scores(stored, adapt, of_base, ranks) for of_base in (True, False)]
        finally:  # the losses stand without them
            if is_leader:
                report = adaptation_report(stored, folder.rows(), *scores)
                write_whole(folder.path / REPORT_FILE, json.dumps(report, indent=1) + "\n")
                say("".join(f"\n{table.text()}\n" for table in adaptation_tables(report)))
        if is_leader and scores:
            benchmark_progress.record(folder, unscored=None)


def _scores(stored: Checkpoint, adapt: AdaptConfig, of_base: bool, ranks: Ranks | None) -> Any:
    """The first rank's result. A finished evaluation is kept, so the same command goes on after an interruption."""
    request = Request(
        stored.path,
        suites=adapt.suites,
        tasks=adapt.tasks,
        limit=adapt.limit,
        run_code=adapt.run_code,
        context=context_length(stored),
        tokenizer=stored.tokenizer if of_base and not open_base(stored).tokenizer else None,
    )

    def prepare() -> tuple[Request, Any]:
        asked = digest([repr(choose(adapt.suites, adapt.tasks)), adapt.limit])[:8]
        name = "base" if of_base else stored.path.name
        out = stored.path.parents[1] / BENCHMARKS_FOLDER / f"{name}-{asked}"
        if (out / RESULTS_FILE).exists() and (kept := json.loads((out / RESULTS_FILE).read_bytes()))["finished"]:
            return request, kept
        shutil.rmtree(out, ignore_errors=True)
        say(f"Running the benchmarks on {'the base' if of_base else 'the adapted model'}, into {out}.")
        model: Path = open_base(stored).path if of_base else stored.path
        return replace(request, model=model, out=out), None

    ready, kept = ranks.from_leader(prepare) if ranks else prepare()
    gc.collect()  # the trainer, or the model before this one
    torch.cuda.empty_cache()
    with redirect_stdout(sys.stderr):  # some tasks print
        return kept or evaluate(ready, ranks)


class Ending(NamedTuple):
    """What needs `analysis`, which `train` does not import, for a kind of run."""

    check: Callable[[Recipe], None] = lambda recipe: None
    report: Callable[[TrainRecipe], None] = lambda recipe: None


_ENDINGS: dict[type[Task], Ending] = {Adaptation: Ending(check_adaptation, report_adaptation)}


def ending_of(recipe: TrainRecipe) -> Ending:
    return _ENDINGS.get(task_class(recipe), Ending())
