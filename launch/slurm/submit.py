"""Hands a run to Slurm, with copies of its recipe and of this code."""

import getpass
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Collection
from contextlib import suppress
from copy import deepcopy
from itertools import count
from pathlib import Path

from ...errors import InputError
from ...files import write_files
from ...model.storage.checkpoint import Checkpoint, Damaged, checkpoints_in
from ...model.user_code import code_files, stored_name
from ...settings import require
from ...train.folder import RunFolder
from ...train.resuming import refuse_changes, resumed_recipe
from ..config import Recipe
from ..recipe import resolved_yaml
from .directives import LOG, directives
from .options import Options, overruled_variables, parse
from .script import SCRIPT, script

PACKAGE = Path(__file__).parents[2]


def _slurm(*command: str, without: Collection[str] = ()) -> str:
    require(shutil.which(command[0]), f"{command[0]} is not on the PATH: submit from a login node, or use --dry-run")
    # A user's default filters for squeue would hide jobs, and a job that submits would pass its shape on.
    unwanted = r"SQUEUE_|SLURM_(?!CONF|CLUSTERS|JWT)" if "SLURM_JOB_ID" in os.environ else "SQUEUE_"
    environment = {
        name: value for name, value in os.environ.items() if not (re.match(unwanted, name) or name in without)
    }
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    require(result.returncode == 0, f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def _jobs_folder(recipe: Recipe, is_check: bool = False) -> Path:
    return Path(str(recipe.run.dir)).resolve() / ("checks" if is_check else "jobs")


def next_job_folder(recipe: Recipe, is_check: bool = False) -> Path:
    folders = (_jobs_folder(recipe, is_check) / str(number) for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def _filled(pattern: str, options: Options, job_id: str) -> str:
    """A file name of Slurm's, with the symbols replaced that are known before the job starts."""
    known = {"%": "%", "j": job_id, "A": job_id, "x": options.get("--job-name") or ""}

    def value(match: re.Match[str]) -> str:
        text = getpass.getuser() if match[2] == "u" else known.get(match[2], match[0])
        return text.zfill(int(match[1] or 0)) if match[2] in "jA" else text

    return re.sub(r"%(\d*)(.)", value, pattern)


def log_path(job: Path, job_id: str) -> Path:
    """By the job's own script, as the recipe may have changed since."""
    try:
        lines = re.findall(r"^#SBATCH (.*)", (job / SCRIPT).read_text(encoding="utf-8").partition("\n\n")[0], re.M)
    except OSError:
        return job / LOG
    options = parse([" ".join(shlex.split(line)) for line in lines], str(job / SCRIPT))
    return Path(_filled(output, options, job_id)) if (output := options.get("--output")) else job / LOG


def queued_job(recipe: Recipe) -> tuple[str, Path] | None:
    """The id and the log of the job that is waiting or running for this run."""
    jobs = _jobs_folder(recipe)
    if jobs.exists():
        clusters = recipe.launch.sbatch_options.get("--clusters") or os.environ.get("SBATCH_CLUSTERS")
        where = [f"--clusters={clusters}"] if clusters else []
        for line in _slurm("squeue", "--me", "--all", "--noheader", "--format=%i %o", *where).splitlines():
            job_id, _, command = line.partition(" ")
            if Path(command).parent.parent == jobs:
                return job_id, log_path(Path(command).parent, job_id)
    return None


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
    if dry_run:
        return text
    if not check and (queued := queued_job(recipe)):
        return queued[0]
    data = recipe.data
    require(data.paths or data.sources or data.mix or data.pairs, "the recipe names no shards: set data.paths")
    run = RunFolder(str(recipe.run.dir))
    run.check_is_ours()
    if not check:
        refuse_before_queuing(recipe, run)
    recipe = deepcopy(recipe)
    for part in recipe.model.parts.values():
        part.file = str(job / stored_name(part))
    if check:
        recipe.run.dir, recipe.train.stop_at, recipe.log.wandb_project = str(job / "run"), None, None
    try:
        job.mkdir(parents=True)
        (job / SCRIPT).write_text(text, encoding="utf-8")
        (job / "recipe.yaml").write_text(resolved_yaml(recipe, with_typed=True), encoding="utf-8")
        _copy_code(PACKAGE, job / "ncp")
        write_files(job, code_files(recipe.model))
        for log in filter(None, map(options.get, ["--output", "--error"])):
            # Without the folder of its log, a job fails and says nothing.
            if not re.search(r"%\d*[^%xu]", os.path.dirname(log).replace("%%", "")):
                Path(_filled(log, options, "")).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot prepare the job in {job}: {error}") from None
    try:
        answer = _slurm("sbatch", "--parsable", str(job / SCRIPT), without=overruled_variables(options))
        require(answer.strip(), "sbatch gave no job id")
        return answer.strip().splitlines()[-1].split(";")[0]
    except InputError:
        shutil.rmtree(job)
        if not any(job.parent.iterdir()):
            job.parent.rmdir()
        raise


def refuse_before_queuing(recipe: Recipe, run: RunFolder) -> None:
    """What the job would refuse to resume, without the wait."""
    if saved := checkpoints_in(run.checkpoints):
        with suppress(Damaged):  # the job will go back to an earlier one
            stored = Checkpoint(saved[max(saved)])
            refuse_changes(resumed_recipe(recipe, stored), stored)
