"""Hands a run to Slurm, with copies of its recipe and of this code."""

import os
import re
import shutil
from contextlib import suppress
from copy import deepcopy
from itertools import count
from pathlib import Path

from ...analysis.eval.suites import BUNDLED as SUITES
from ...errors import InputError
from ...files import write_files, write_whole
from ...model.storage.checkpoint import Checkpoint, Damaged, checkpoints_in
from ...model.user_code import code_files, stored_name
from ...settings import require
from ...train.folder import RunFolder
from ...train.recipe import TrainRecipe
from ...train.resuming import refuse_changes, resumed_recipe
from ..config import Recipe
from ..recipe import resolved_yaml
from .directives import directives
from .options import overruled_variables
from .queue import SCRIPT, filled, log_path, my_jobs, slurm
from .script import script

PACKAGE = Path(__file__).parents[2]


def _jobs_folder(recipe: Recipe, is_check: bool = False) -> Path:
    return Path(str(recipe.run.dir)).resolve() / ("checks" if is_check else "jobs")


def next_job_folder(recipe: Recipe, is_check: bool = False) -> Path:
    folders = (_jobs_folder(recipe, is_check) / str(number) for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def queued_job(recipe: Recipe) -> tuple[str, Path] | None:
    """The id and the log of the job that is waiting or running for this run."""
    jobs = _jobs_folder(recipe)
    found = my_jobs(recipe.launch.sbatch_options.get("--clusters")).get(jobs) if jobs.exists() else None
    return found and (found.id, log_path(found.folder, found.id))


def is_queued(recipe: Recipe) -> bool:
    return queued_job(recipe) is not None


def _copy_code(source: Path, target: Path) -> None:
    """Modules only: in a checkout, the package's folder also holds environments, shards and runs."""
    target.mkdir()
    (target / "__init__.py").touch()  # or Python would fill the package up from the installed one
    for path in source.iterdir():
        if path.suffix in (".py", ".cpp", ".sh") and path.is_file():
            shutil.copyfile(path, target / path.name)
        elif path == PACKAGE / "kernels" or os.path.isfile(path / "__init__.py"):
            _copy_code(path, target / path.name)


def submit(recipe: Recipe, dry_run: bool = False, check: bool = False) -> str:
    """Returns the job's id, or on a dry run its script. A run that is in the queue keeps the job that it has."""
    job = next_job_folder(recipe, check)
    text, options = script(recipe, job, check), directives(recipe, job, check)
    recipe.check_benchmarks(with_data=False)
    if dry_run:
        return text
    if not check and (queued := queued_job(recipe)):
        return queued[0]
    data = recipe.data
    require(data.paths or data.sources or data.mix or data.pairs, "the recipe names no shards: set data.paths")
    run = RunFolder(str(recipe.run.dir))
    run.check_is_ours()
    recipe = deepcopy(recipe)
    if not check:
        # The job's recipe states every key, so it could not tell a bundled recipe's new milestones from the user's.
        recipe.checkpoint = refuse_before_queuing(recipe, run).checkpoint
    for part in recipe.model.parts.values():
        part.file = str(job / stored_name(part))
    if check:
        recipe.run.dir, recipe.train.stop_at, recipe.log.wandb_project = str(job / "run"), None, None
    try:
        job.mkdir(parents=True)
        write_whole(job / SCRIPT, text)
        write_whole(job / "recipe.yaml", resolved_yaml(recipe, with_typed=True))
        _copy_code(PACKAGE, job / "ncp")
        shutil.copytree(SUITES, job / "ncp" / SUITES.relative_to(PACKAGE))
        write_files(job, code_files(recipe.model))
        for log in filter(None, map(options.get, ["--output", "--error"])):
            # Without the folder of its log, a job fails and says nothing.
            if not re.search(r"%\d*[^%xu]", os.path.dirname(log).replace("%%", "")):
                Path(filled(log, options, "")).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot prepare the job in {job}: {error}") from None
    try:
        answer = slurm("sbatch", "--parsable", str(job / SCRIPT), without=overruled_variables(options))
        require(answer.strip(), "sbatch gave no job id")
        return answer.strip().splitlines()[-1].split(";")[0]
    except InputError:
        shutil.rmtree(job)
        if not any(job.parent.iterdir()):
            job.parent.rmdir()
        raise


def refuse_before_queuing(recipe: Recipe, run: RunFolder) -> TrainRecipe:
    """Refuse what the job would refuse to resume, without the wait, and return the recipe that it would resume with."""
    if saved := checkpoints_in(run.checkpoints):
        with suppress(Damaged):  # the job will go back to an earlier one
            stored = Checkpoint(saved[max(saved)])
            refuse_changes(resumed := resumed_recipe(recipe, stored), stored)
            return resumed
    return recipe
