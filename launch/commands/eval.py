import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from ...redaction import redact_settings, safe_print
from .model_arguments import ComputeType, ModelName, RunCode, Suites, TaskFolder, Tasks, TokenizerName, TrustCode

#: The other ranks wait while the first downloads a model.
PATIENCE_MINUTES = 240


def eval(
    model: ModelName,
    shards: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Token shards to measure the loss on. Repeatable.")
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Documents to measure the loss on. Repeatable.")
    ] = None,
    suite: Suites = None,
    task: Tasks = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for the results; with tasks, one under evals/.")
    ] = None,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Score every checkpoint that the run has kept, into its metrics.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, help="At most this many windows, documents or examples of each.")
    ] = None,
    shots: Annotated[int | None, typer.Option(min=0, help="Solved examples before each question of a --task.")] = None,
    run_code: RunCode = False,
    task_folder: TaskFolder = None,
    text_field: Annotated[str, typer.Option(help="The field or column that holds the text.")] = "text",
    dtype: Annotated[str | None, typer.Option(help="Integer type of shards that record none.")] = None,
    context: Annotated[
        int | None, typer.Option(min=2, help="Tokens that the model sees at once; by default as it was trained.")
    ] = None,
    batch_tokens: Annotated[int, typer.Option(min=1, help="Tokens in a batch on each rank.")] = 16384,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks on this machine; by default one a GPU.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Of the choice of shots, and of sampling.")] = 1234,
    precision: ComputeType = None,
    tokenizer: TokenizerName = None,
    trust_code: TrustCode = False,
) -> None:
    """Measure loss and concept probes on shards or text, or run benchmarks. By default, on a run's held-out set.

    Example: ncp eval runs/first --text notes.txt --suite choice
    """
    from ..config import LaunchConfig
    from ..local import become_ranks, is_worker

    become_ranks(LaunchConfig(nproc), sys.argv[1:])
    from ...analysis.eval.checkpoints import score_checkpoints
    from ...analysis.eval.evaluation import Request, evaluate
    from ...analysis.eval.tables import evaluation_tables, scores_by_step
    from ...train.distributed.ranks import join_ranks

    request = Request(
        model,
        shards or [],
        text or [],
        suite or [],
        task or [],
        out=out and out.expanduser(),
        limit=limit,
        shots=shots,
        run_code=run_code,
        task_folder=task_folder,
        text_field=text_field,
        dtype=dtype,
        context=context,
        batch_tokens=batch_tokens,
        seed=seed,
        precision=precision,
        tokenizer=tokenizer,
        trust_code=trust_code,
    )
    # Some tasks print.
    with redirect_stdout(sys.stderr), join_ranks(None, PATIENCE_MINUTES) if is_worker() else nullcontext() as ranks:
        results: Any = (score_checkpoints if checkpoints else evaluate)(request, ranks)
    if results is None:
        return
    results = redact_settings(results)  # A task's config may hold the address of its data.
    if checkpoints:
        print(json.dumps(results, indent=2) if as_json else scores_by_step(results).text())
        return
    print(json.dumps(results, indent=2) if as_json else "\n\n".join(each.text() for each in evaluation_tables(results)))
    if results["out"] and not as_json:
        safe_print(f"\nThe results are in {results['out']}.")
