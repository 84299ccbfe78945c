"""One evaluation from start to end: checks what is asked, loads the model, measures, and keeps the results."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...data.shards.manifest import digest
from ...errors import InputError
from ...files import write_whole
from ...model.inference.text import TextModel
from ...model.storage.loading import StoredModel, build_model, context_length, open_model, placement, verify_weights
from ...model.storage.tokenizer import model_tokenizer
from ...redaction import redact, redact_settings
from ...settings import require
from ..benchmarks import FORMAT_VERSION, SEED, Results, run_tasks
from .answers import BATCH_TOKENS
from .passages import Passage, held_out_passages, shard_passages, text_passages
from .perplexity import measure
from .results_folder import check_is_free, claiming
from .task_loading import choose, load_tasks
from .worker_pool import WorkerPool

if TYPE_CHECKING:
    from ...train.distributed.ranks import Ranks

RESULTS_FILE, DEFAULT_FOLDER = "results.json", "evals"


@dataclass(frozen=True)
class Request:
    """The arguments of `ncp eval`."""

    model: str | Path
    shards: Sequence[str] = ()
    texts: Sequence[str] = ()
    suites: Sequence[str] = ()
    tasks: Sequence[str] = ()
    out: Path | None = None
    limit: int | None = None
    shots: int | None = None
    run_code: bool = False
    task_folder: Path | None = None
    text_field: str = "text"
    dtype: str | None = None
    context: int | None = None
    batch_tokens: int = BATCH_TOKENS
    seed: int = SEED
    precision: str | None = None
    tokenizer: str | None = None
    trust_code: bool = False
    #: Whether each example's output goes into a folder.
    keeps_samples: bool = True


class Evaluation:
    """Making one finds all the faults that can be found without the weights."""

    def __init__(self, request: Request, stored: StoredModel | None = None) -> None:
        """`stored` is the request's model, if it is open already."""
        self.request = request
        self.chosen = choose(request.suites, request.tasks, request.shots)
        self.stored = stored or open_model(request.model, request.trust_code)
        options = replace(request, model=self.stored.path.resolve(), out=None, batch_tokens=0)
        self.identity = digest([repr(options), repr(self.chosen)])
        if request.out is not None:
            check_is_free(request.out, self.identity)
        self.context = request.context or context_length(self.stored)
        is_needed = self.chosen.benchmarks or request.texts or request.tokenizer or self.stored.tokenizer
        self.tokenizer = model_tokenizer(self.stored, request.tokenizer) if is_needed else None
        self.passages = self._passages(self.stored)
        benchmarks = self.chosen.benchmarks
        self.tasks = load_tasks(benchmarks, request.task_folder, request.run_code) if benchmarks else {}
        verify_weights(self.stored)

    def _passages(self, stored: StoredModel) -> dict[str, Iterator[Passage]]:
        request, tokenizer = self.request, self.tokenizer
        self.is_held_out_set = not (request.shards or request.texts or self.chosen.benchmarks)
        if self.is_held_out_set:
            require(
                request.context is None, "a run's held-out set has its own length: --context needs --shards or --text"
            )
            return held_out_passages(stored, tokenizer, request.limit)
        cut = self.context, request.limit
        named = [shard_passages(path, stored, tokenizer, *cut, request.dtype) for path in dict.fromkeys(request.shards)]
        for path in request.texts:
            assert tokenizer is not None
            named.append((path, text_passages(path, tokenizer, *cut, request.text_field)))
        found: dict[str, Iterator[Passage]] = {}
        for name, passages in named:
            require(redact(name) not in found, f"{name} is named twice")
            found[redact(name)] = passages
        return found

    def run(self, workers: WorkerPool) -> Results:
        out = self._folder()
        with claiming(out, self.identity) if out else nullcontext():
            return self._measure(workers, out)

    def _measure(self, workers: WorkerPool, out: Path | None) -> Results:
        request = self.request
        results: Results = {
            "version": FORMAT_VERSION,
            "model": str(self.stored.path.absolute()),
            "precision": str(workers.model.head.weight.dtype).removeprefix("torch."),
            "context": self.context,
            "limit": request.limit,
            "out": out and str(out),
            "finished": False,
            "losses": {},
            "suites": {},
            "tasks": {},
        }

        def keep(name: str, row: Results) -> None:
            """After each task, so that a job that is cut off leaves those before it."""
            if out is None:
                return
            file = f"{len(results['tasks']) + 1:02d}-{_file_name(name)}.jsonl"
            write_whole(out / file, "".join(json.dumps(each) + "\n" for each in row.pop("samples")))
            row["samples_file"], results["tasks"][name] = file, row
            _save(out, results)

        for name, passages in self.passages.items():
            results["losses"][name] = measure(name, passages, workers, request.batch_tokens, self.is_held_out_set)
            _save(out, results)
        if self.tasks and self.tokenizer:
            loaded = TextModel(workers.model, self.tokenizer, self.context)
            options = request.limit, request.batch_tokens, request.seed
            results |= run_tasks(loaded, workers, self.chosen, self.tasks, *options, keep)
        results["finished"] = True
        _save(out, results)
        return results

    def _folder(self) -> Path | None:
        """Each example's output is kept even where no folder is named."""
        try:
            if self.request.out is None and self.tasks and self.request.keeps_samples:
                stem = f"{_file_name(Path(self.request.model).name)}-{time.strftime('%Y%m%d-%H%M%S')}"
                for attempt in count(1):
                    with suppress(FileExistsError):
                        (folder := Path(DEFAULT_FOLDER, stem + f"-{attempt}" * (attempt > 1))).mkdir(parents=True)
                        return folder
        except OSError as error:
            raise InputError(f"cannot make a folder for the results: {error}") from None
        return self.request.out


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name)[:100]


def _save(out: Path | None, results: Results) -> None:
    if out is not None:
        write_whole(out / RESULTS_FILE, json.dumps(redact_settings(results), indent=2) + "\n")


def evaluate(request: Request, ranks: "Ranks | None" = None) -> dict[str, Any] | None:
    """With `ranks`, every rank calls it, and the first alone gets the results."""
    if ranks is None:
        job = Evaluation(request)
        return job.run(WorkerPool(build_model(job.stored, *placement(None, request.precision))))
    # All ranks open the model before the tasks load, since a run that is training may prune the checkpoint meanwhile.
    opened = []
    with ranks.together():
        if ranks.is_leader:
            opened.append(open_model(request.model, request.trust_code))
    path = ranks.from_leader(lambda: opened[0].path)
    with ranks.together():
        stored = opened[0] if opened else open_model(path, request.trust_code)
    with ranks.together():
        first = Evaluation(request, stored) if ranks.is_leader else None
    with ranks.together():
        workers = WorkerPool(build_model(stored, *placement(ranks.device, request.precision)), ranks)
    return workers.lead(lambda: first.run(workers) if first else None)
