"""Hands a run to Slurm, with copies of its recipe and of this code."""

import os
import re
import shutil
import subprocess
from copy import deepcopy
from itertools import count
from pathlib import Path

from ..errors import InputError
from ..settings import require
from ..train.folder import RunFolder
from .config import Recipe
from .sbatch import LOG, script

PACKAGE = Path(__file__).parents[1]
SCRIPT = "job.sbatch"


def _slurm(*command: str) -> str:
    require(shutil.which(command[0]), f"{command[0]} is not on the PATH: submit from a login node, or use --dry-run")
    # A user's default filters for squeue would hide jobs, and a job that submits would pass its shape on.
    unwanted = r"SQUEUE_|SLURM_(?!CONF|CLUSTERS|JWT)" if "SLURM_JOB_ID" in os.environ else "SQUEUE_"
    environment = {name: value for name, value in os.environ.items() if not re.match(unwanted, name)}
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    require(result.returncode == 0, f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def _jobs_folder(recipe: Recipe, is_check: bool = False) -> Path:
    return Path(str(recipe.run.dir)).resolve() / ("checks" if is_check else "jobs")


def next_job_folder(recipe: Recipe, is_check: bool = False) -> Path:
    folders = (_jobs_folder(recipe, is_check) / str(number) for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def queued_job(recipe: Recipe) -> tuple[str, Path] | None:
    """The id and the log of the job that is waiting or running for this run."""
    jobs = _jobs_folder(recipe)
    if jobs.exists():
        for line in _slurm("squeue", "--me", "--all", "--noheader", "--format=%i %o").splitlines():
            job_id, _, command = line.partition(" ")
            if Path(command).parent.parent == jobs:
                return job_id, Path(command).with_name(LOG)
    return None


def is_queued(recipe: Recipe) -> bool:
    return queued_job(recipe) is not None


def _copy_code(source: Path, target: Path) -> None:
    """Modules only: in a checkout, the package's folder also holds environments, shards and runs."""
    target.mkdir()
    (target / "__init__.py").touch()  # or Python would fill the package up from the installed one
    for path in source.iterdir():
        if path.suffix in (".py", ".cpp") and path.is_file():
            shutil.copyfile(path, target / path.name)
        elif path == PACKAGE / "kernels" or os.path.isfile(path / "__init__.py"):
            _copy_code(path, target / path.name)


def submit(recipe: Recipe, dry_run: bool = False, check: bool = False) -> str:
    """Returns the job's id, or on a dry run its script. A run that is in the queue keeps the job that it has."""
    job = next_job_folder(recipe, check)
    text = script(recipe, job, check)
    if dry_run:
        return text
    if not check and (queued := queued_job(recipe)):
        return queued[0]
    data = recipe.data
    require(data.paths or data.sources or data.mix or data.pairs, "the recipe names no shards: set data.paths")
    run = RunFolder(str(recipe.run.dir))
    run.check_is_ours()
    if check:
        recipe = deepcopy(recipe)
        recipe.run.dir, recipe.train.stop_at, recipe.log.wandb_project = str(job / "run"), None, None
    try:
        job.mkdir(parents=True)
        (job / SCRIPT).write_text(text, encoding="utf-8")
        (job / "recipe.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
        _copy_code(PACKAGE, job / "ncp")
    except OSError as error:
        raise InputError(f"cannot prepare the job in {job}: {error}") from None
    try:
        return _slurm("sbatch", "--parsable", str(job / SCRIPT)).splitlines()[-1].split(";")[0]
    except InputError:
        shutil.rmtree(job)
        if not any(job.parent.iterdir()):
            job.parent.rmdir()
        raise
