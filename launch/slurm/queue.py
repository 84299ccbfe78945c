"""Asks Slurm about the user's jobs, and finds their logs."""

import getpass
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ...settings import require
from .options import Options, parse

#: In a job's folder.
SCRIPT, LOG = "job.sbatch", "slurm.log"


class Job(NamedTuple):
    id: str
    #: As squeue writes it, such as PENDING.
    state: str
    folder: Path


def slurm(*command: str, without: Collection[str] = (), seconds: float | None = None) -> str:
    require(shutil.which(command[0]), f"{command[0]} is not on the PATH: submit from a login node, or use --dry-run")
    # A user's default filters for squeue would hide jobs, and a job that submits would pass its shape on.
    unwanted = r"SQUEUE_|SLURM_(?!CONF|CLUSTERS|JWT)" if "SLURM_JOB_ID" in os.environ else "SQUEUE_"
    environment = {
        name: value for name, value in os.environ.items() if not (re.match(unwanted, name) or name in without)
    }
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, timeout=seconds)
    require(result.returncode == 0, f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def my_jobs(clusters: str | None = None, seconds: float | None = None) -> dict[Path, Job]:
    """Those that are waiting or running, by the folder that holds their own."""
    where = [f"--clusters={clusters}"] if (clusters := clusters or os.environ.get("SBATCH_CLUSTERS")) else []
    lines = slurm("squeue", "--me", "--all", "--noheader", "--format=%i %T %o", *where, seconds=seconds).splitlines()
    fields = (line.split(" ", 2) for line in reversed(lines))
    jobs = (Job(each[0], each[1], Path(each[2]).parent) for each in fields if len(each) == 3)
    return {job.folder.parent: job for job in jobs}


def filled(pattern: str, options: Options, job_id: str) -> str:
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
    return Path(filled(output, options, job_id)) if (output := options.get("--output")) else job / LOG
