"""Benchmarks on a model that is being trained. Whatever goes wrong with one, the run goes on."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from ...data.dataset import KeptTokenizer
from ...data.tokenize.tokenizer_files import fetched
from ...errors import InputError
from ...model.inference.text import TextModel
from ...model.network import LanguageModel
from ...settings import require
from ...train.distributed.ranks import Ranks
from ...train.eval_config import EvalConfig
from ...train.monitoring.reporting import say
from ..benchmarks import SEED, Results, check_metrics, run_tasks
from .answers import BATCH_TOKENS
from .suites import average
from .task_loading import Chosen, choose, find_tasks, load_tasks, naming_key
from .worker_pool import WorkerPool


def as_metrics(results: Results, limit: int | None) -> dict[str, float]:
    """Scores on some of the examples have keys of their own, so that they never share a curve with others."""
    scores = {name: each["score"] for kind in ("suites", "tasks") for name, each in results[kind].items()}
    scores |= {f"loss/{name}": each["loss"] for name, each in results.get("losses", {}).items()}
    return {f"eval/{name}" + f"@{limit}" * bool(limit): score for name, score in scores.items() if score is not None}


class Benchmarks:
    """Making one finds wrong names. In a new run it also finds all that keeps the tasks from loading."""

    def __init__(self, config: EvalConfig, ranks: Ranks, tokenizer: KeptTokenizer, is_resumed: bool) -> None:
        self.config, self.ranks, self.tokenizer = config, ranks, tokenizer
        self.ready: dict[str, Any] = {}
        ranks.watchdog.enter("loading the benchmarks", slow=True)
        with ranks.together(), redirect_stdout(sys.stderr), naming_key("eval.run_code"):
            require(
                tokenizer, "eval.suites and eval.tasks need a tokenizer, and the shards have none: set data.tokenizer"
            )
            self.chosen = choose(config.suites, config.tasks)
            if ranks.is_leader and is_resumed:  # a host that is down must not keep it from going on
                find_tasks(self.chosen.benchmarks, None, config.run_code)
            elif ranks.is_leader:
                self.ready = load_tasks(self.chosen.benchmarks, None, config.run_code)
                check_metrics(self.chosen, self.ready)

    def __call__(
        self, whole_model: Callable[[], LanguageModel], context: int, is_stopping: Callable[[], bool]
    ) -> dict[str, float]:
        def between_batches() -> None:
            self.ranks.watchdog.enter("a benchmark", slow=True)
            require(not is_stopping(), "the run was asked to stop")

        try:
            workers = WorkerPool(whole_model(), self.ranks, between_batches)
        except InputError as error:
            if self.ranks.is_leader:
                say(f"No benchmarks at this step: {error}")
            return {}
        return workers.lead(lambda: self._scores(workers, context)) or {}

    def _scores(self, workers: WorkerPool, context: int) -> dict[str, float]:
        rows = {}
        for name in self.chosen.benchmarks:
            try:
                with redirect_stdout(sys.stderr):  # some tasks print
                    rows[name] = self._row(name, workers, context)
            except (Exception, SystemExit) as error:  # a task is a data set and code of its own
                say(f"No score for {name} at this step: {error}")
        suites = {
            name: average([rows[each] for each in parts])
            for name, parts in self.chosen.suites.items()
            if rows.keys() >= {*parts}
        }
        return as_metrics({"suites": suites, "tasks": rows}, self.config.limit)

    def _row(self, name: str, workers: WorkerPool, context: int) -> Results:
        workers.between_batches()
        alone = Chosen({name: self.chosen.benchmarks[name]}, {})
        if name not in self.ready:
            self.ready |= load_tasks(alone.benchmarks, None, self.config.run_code)
        assert self.tokenizer is not None
        self.tokenizer = fetched(self.tokenizer)
        loaded, ready = TextModel(workers.model, self.tokenizer, context), {name: self.ready[name]}
        return run_tasks(loaded, workers, alone, ready, self.config.limit, BATCH_TOKENS, SEED)["tasks"][name]
