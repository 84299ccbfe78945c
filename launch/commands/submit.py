from typing import Annotated

import typer

from ...redaction import safe_print
from .arguments import Overrides, RecipeName, TrustRecipe, with_trust


def submit(
    recipe: RecipeName,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the sbatch script, and write nothing.")] = False,
    check: Annotated[
        bool,
        typer.Option("--check", help="Submit a short job that tries kernels, collectives, a save and a resume."),
    ] = False,
    trust_code: TrustRecipe = False,
) -> None:
    """Train under Slurm, in a job that saves and requeues itself until the run is finished.

    Example: ncp submit ncp-1b data.paths=shards/mine launch.nodes=4 launch.partition=gpu launch.time=12:00:00
    """
    from ..recipe import load_recipe

    loaded = load_recipe(recipe, with_trust(overrides, trust_code), trust_code=trust_code or not dry_run)
    # These import PyTorch, which bad input need not wait for.
    from ..slurm import submit as slurm
    from ..slurm.queue import log_path

    if dry_run:
        print(slurm.submit(loaded, dry_run=True, check=check), end="")
    elif not check and (queued := slurm.queued_job(loaded)):
        safe_print(f"Job {queued[0]} is in the queue for this run, and keeps its own recipe. Its log is {queued[1]}")
    else:
        job = slurm.next_job_folder(loaded, check)
        job_id = slurm.submit(loaded, check=check)
        safe_print(f"Submitted job {job_id}. Its log will be {log_path(job, job_id)}")
