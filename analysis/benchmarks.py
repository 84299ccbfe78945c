"""Runs lm-eval's tasks on a model, and returns the scores as plain data."""

import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from ..model.inference.text import TextModel
from ..settings import require
from .eval.answers import BATCH_TOKENS
from .eval.suites import Benchmark, average
from .eval.task_loading import Chosen, blaming, choose, load_tasks
from .eval.worker_pool import WorkerPool

FORMAT_VERSION = 1
#: Of the bootstrap, for the metrics that are not means.
RESAMPLES = 1000
#: That of lm-eval, so that the same shots are drawn.
SEED = 1234
#: A metric of our own: the bits that the right answer costs, over its UTF-8 bytes.
ANSWER_BITS = "answer_bits_per_byte"
Results = dict[str, Any]


def run_benchmarks(
    model: str | Path | TextModel,
    suites: Sequence[str] = (),
    tasks: Sequence[str] = (),
    *,
    shots: int | None = None,
    limit: int | None = None,
    run_code: bool = False,
    task_folder: str | Path | None = None,
    context: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    seed: int = SEED,
    precision: str | None = None,
    tokenizer: str | None = None,
    trust_code: bool = False,
) -> Results:
    """`suites` are bundled names or files; `tasks` are lm-eval's names or task files. The options are `ncp eval`'s.

    Returns `{"suites": {NAME: {"score", "stderr", "tasks"}}, "tasks": {NAME: {"score", "stderr", "metric", "shots",
    "examples", "samples", ...}}}`, in which a suite's tasks are named SUITE/TASK. It holds only what JSON can.
    """
    require(suites or tasks, "name a suite or a task")
    chosen = choose(suites, tasks, shots)
    ready = load_tasks(chosen.benchmarks, task_folder, run_code)
    if not isinstance(model, TextModel):
        model = TextModel.load(model, precision=precision, tokenizer=tokenizer, trust_code=trust_code)
    loaded = replace(model, context=context or model.context)
    return run_tasks(loaded, WorkerPool(loaded.model), chosen, ready, limit, batch_tokens, seed)


def run_tasks(
    loaded: TextModel,
    workers: WorkerPool,
    chosen: Chosen,
    ready: dict[str, Any],
    limit: int | None,
    batch_tokens: int,
    seed: int,
    on_done: Callable[[str, Results], None] = lambda name, row: None,
) -> Results:
    from lm_eval.evaluator import evaluate

    from .eval.harness import Harness, writing_of

    require(limit is None or limit >= 1, f"the limit must be at least 1, not {limit}")
    check_metrics(chosen, ready)  # now, and not hours later
    for name, each in ready.items():
        with blaming(name):
            for task in each["tasks"].values():
                if task.get_config("output_type") == "generate_until":
                    writing_of(task.get_config("generation_kwargs") or {}, loaded.context)
    rows = {}
    for name, benchmark in chosen.benchmarks.items():
        # Anew for each, so that a task's score does not depend on those before it.
        random.seed(seed)
        np.random.seed(seed)
        for task in ready[name]["tasks"].values():
            task.set_fewshot_seed(seed)
        harness = Harness(loaded, workers, name, batch_tokens, seed)
        with blaming(name):
            found = evaluate(harness, ready[name], limit=limit, bootstrap_iters=RESAMPLES, confirm_run_unsafe_code=True)
            for leaf, task in ready[name]["tasks"].items() if benchmark.metric == ANSWER_BITS else ():
                found["results"][leaf] |= _answer_bits(task, found["samples"][leaf])
            rows[name] = _row(benchmark, list(ready[name]["tasks"]), _plain(found)) | {"truncated": harness.truncated}
        on_done(name, rows[name])
    suites = {name: average([rows[row] for row in parts]) | {"tasks": parts} for name, parts in chosen.suites.items()}
    return {
        "version": FORMAT_VERSION,
        "lm_eval": version("lm_eval"),
        "limit": limit,
        "seed": seed,
        "suites": suites,
        "tasks": rows,
    }


def check_metrics(chosen: Chosen, ready: dict[str, Any]) -> None:
    for name, each in ready.items():
        with blaming(name):
            for task in each["tasks"].values():
                _check_metric(chosen.benchmarks[name].metric, task)


def _answer_bits(task: Any, samples: list[dict[str, Any]]) -> Results:
    """The mean over the examples, as lm-eval would key it. Of several right answers, the first counts."""
    for sample in samples:
        right, doc = 0, sample["doc"]
        if task.get_config("output_type") == "multiple_choice":
            given = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
            given = given[0] if isinstance(given, list) else given
            right = task.doc_to_choice(doc).index(given) if isinstance(given, str) else given
        chance, answer = sample["filtered_resps"][right][0], sample["arguments"][right][1]
        sample[ANSWER_BITS] = -chance / math.log(2) / len(answer.encode())
    bits = [sample[ANSWER_BITS] for sample in samples]
    error = stdev(bits) / math.sqrt(len(bits)) if len(bits) > 1 else None
    return {f"{ANSWER_BITS},none": fmean(bits), f"{ANSWER_BITS}_stderr,none": error}


def _check_metric(metric: str | None, task: Any) -> None:
    if metric == ANSWER_BITS:
        kind = task.get_config("output_type")
        require(kind in ("multiple_choice", "loglikelihood"), f"{metric} needs a task that scores answers, not {kind}")
        return
    stated = [each["metric"] for each in task.get_config("metric_list") or []]
    # A function names its results itself.
    if metric and stated and all(isinstance(each, str) for each in stated) and not task.get_config("process_results"):
        require(metric.partition(",")[0] in stated, f"the task has no metric {metric}, only {', '.join(stated)}")


def _plain(value: Any) -> Any:
    def other(each: Any) -> Any:
        return each.tolist() if hasattr(each, "tolist") else getattr(each, "__qualname__", None) or str(each)

    return json.loads(json.dumps(value, default=other), parse_constant=lambda _: None)


def _metrics(found: dict[str, Any]) -> Results:
    """From lm-eval's keys `METRIC,FILTER` and `METRIC_stderr,FILTER`."""

    def number(value: Any) -> float | None:
        return float(value) if isinstance(value, Real) and math.isfinite(value) else None

    return {
        key.removesuffix(",none"): {
            "score": number(value),
            "stderr": number(found.get(key.replace(",", "_stderr,", 1))),
        }
        for key, value in found.items()
        if "," in key and "_stderr," not in key
    }


def _row(benchmark: Benchmark, leaves: list[str], found: dict[str, Any]) -> Results:
    parts = {leaf: _metrics(found["results"][leaf]) for leaf in leaves}
    shared = [key for key in parts[leaves[0]] if all(key in each for each in parts.values())]
    metrics = {key: average([each[key] for each in parts.values()]) for key in shared}
    metric = benchmark.metric and benchmark.metric.removesuffix(",none")
    if metric is None:  # Outside a suite, a group is averaged as lm-eval defines it.
        groups, members = (
            found.get("groups", {}),
            {each for names in found["group_subtasks"].values() for each in names},
        )
        metrics = next((_metrics(groups[name]) for name in groups if name not in members), {}) or metrics
        metric = next(iter(metrics), None)
    else:
        require(metric in metrics, f"the task has no metric {metric}, only {'; '.join(metrics)}")
    shots = {found["n-shot"][leaf] for leaf in leaves}
    counts = {leaf: found["results"][leaf]["sample_len"] for leaf in leaves}
    return {
        "task": benchmark.task,
        "metric": metric,
        **metrics.get(metric or "", {"score": None, "stderr": None}),
        "shots": shots.pop() if len(shots) == 1 else None,
        "examples": sum(counts.values()),
        "metrics": metrics,
        "parts": {
            leaf: {"examples": counts[leaf], "metrics": parts[leaf], "config": found["configs"][leaf]}
            for leaf in leaves
        },
        "samples": [{"task": leaf, **sample} for leaf in leaves for sample in found["samples"][leaf]],
    }
