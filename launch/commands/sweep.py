import shlex
from typing import Annotated

import typer

from ...redaction import safe_print
from ...settings import require
from .arguments import Overrides, TrustRecipe, with_trust


def sweep(
    name: Annotated[str, typer.Argument(metavar="SWEEP", help="A bundled sweep's name, or a YAML file.")],
    overrides: Overrides = None,
    recipe: Annotated[str | None, typer.Option(metavar="NAME", help="Sweep this recipe in place of its own.")] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit a job for each run, as `ncp submit` does.")] = False,
    jobs: Annotated[int, typer.Option(min=1, metavar="N", help="Train this many at once, here. For CPUs.")] = 1,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs and how far each has come.")] = False,
    trust_code: TrustRecipe = False,
) -> None:
    """Train a grid of recipes and seeds, here or on Slurm. The same command resumes what is unfinished.

    Overrides apply to every run. run.dir is the sweep's folder, by default runs/SWEEP.

    Example: ncp sweep ladder-laptop data.paths=shards/mine
    """
    from ...analysis.experiments.sweep_index import add_to_index
    from ...train.distributed.node import usable_gpus
    from ..local import ranks_here
    from ..sweep import execution
    from ..sweep.compilation import compiled_alike
    from ..sweep.planner import Planner

    require(not slurm or jobs == 1, "--jobs is for runs on this machine, and does not go with --slurm")
    planner = Planner(name, with_trust(overrides, trust_code), recipe, trust_code=trust_code or not dry_run)
    runs = planner.runs()
    for run in runs:
        launch = run.recipe.launch
        if run.recipe.train.context_parallel > 1:
            run.recipe.check_ranks_before_start(launch.nodes * launch.ranks_a_node if slurm else ranks_here(launch))
        if not dry_run or execution.saved_step(run):
            execution.refuse_changed(run, planner.shards(run.recipe))
    for run in {repr((run.recipe.eval, run.recipe.adapt)): run for run in runs}.values():
        run.recipe.check_benchmarks(with_data=False)
    print(execution.plan_table(runs, [planner.architecture(run.recipe) for run in runs]).text(), flush=True)
    if dry_run:
        return

    launch = runs[0].recipe.launch
    if not (launch.gpus_a_node if slurm else usable_gpus()):
        threads = launch.nodes * launch.ranks_a_node * launch.cpus_a_rank if slurm else execution.threads_a_run(jobs)
        runs = compiled_alike(runs, threads)
    add_to_index(planner.folder, [run.entry for run in runs])
    left, folder = [run for run in runs if not execution.has_ended(run)], shlex.quote(str(planner.folder))
    if slurm:
        execution.submit_all(left)
    elif left := execution.run_here(left, jobs):
        print(f"{len(left)} of {len(runs)} runs are unfinished; the same command resumes them.")
        raise typer.Exit(1)
    if diverged := [run.entry.folder for run in runs if execution.has_diverged(run)]:
        safe_print(f"Diverged, and not run again: {', '.join(diverged)}. For the others: ncp compare {folder}")
        raise typer.Exit(1)
    if not left and any(execution.saved_step(run) < run.recipe.train.steps for run in runs):
        print("The runs are paused at train.stop_at; without it they go on.")
    else:
        safe_print(f"{'When the jobs have finished' if left else 'All runs are finished'}: ncp compare {folder}")
