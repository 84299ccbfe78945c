"""How runs are doing, from their files and the queue. It writes nothing, takes no lock, and imports no PyTorch."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from ..analysis.experiments.sweep_index import SPEEDRUN_STAGES, read_index
from ..analysis.table import NOTHING, Table, number
from ..errors import InputError
from ..locking import FolderLock
from ..model.storage.checkpoint import MANIFEST, checkpoints_in
from ..settings import require
from ..train.distributed.logs import STAMP
from ..train.folder import RunFolder
from ..yaml_files import read_yaml
from .slurm.options import parse
from .slurm.queue import LOG, Job, log_path, my_jobs
from .speedrun import stored

#: What a run of a sweep prints goes here, when several run at once.
SWEEP_LOG = "train.log"
SQUEUE_SECONDS, LOG_TAIL_BYTES = 3, 1 << 16
#: A folder that is no run is searched for runs down to this depth.
SEARCH_DEPTH = 3
_ERROR = re.compile(
    rf"^{STAMP}(?:\[rank\d+\]: )?(?:error: (.*)|([\w.]*(?:Error|Exception): .*)|(Not requeued: (?!the job was).*))",
    re.M,
)
_NEW_START = re.compile(r"^(?:Job \S+, attempt \d+, on |.*: [\d,]+ parameters[;,] )", re.M)


@dataclass
class Status:
    path: str
    #: `run`, or `speedrun` for the whole of one, which has no steps and whose time left is its budget's.
    kind: str = "run"
    #: `running`, `queued`, `paused`, `failed`, `finished` or `unreadable`.
    state: str = "paused"
    #: The last that was logged or saved, and the run's last.
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    held_out_loss: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    #: Of training, at that speed.
    seconds_left: float | None = None
    checkpoints: list[int] = field(default_factory=list)
    #: The process that has the run, or its Slurm job.
    job: str | None = None
    error: str | None = None


class Queue:
    """Slurm is asked once, and only about runs that were submitted."""

    def __init__(self) -> None:
        self.trouble: str | None = None
        self._by_clusters: dict[str | None, dict[Path, Job]] = {}

    def job_of(self, run: Path, recipe: dict[str, Any]) -> Job | None:
        if not (run / "jobs").is_dir():
            return None
        clusters = parse(recipe.get("launch", {}).get("options") or [], "launch.options").get("--clusters")
        if clusters not in self._by_clusters:
            self._by_clusters[clusters] = {}
            try:
                require(shutil.which("squeue"), "squeue is not on the PATH")
                self._by_clusters[clusters] = my_jobs(clusters, SQUEUE_SECONDS)
            except (InputError, subprocess.TimeoutExpired) as error:
                self.trouble = f"Slurm was not asked, so a queued run may show as paused: {error}"
        return self._by_clusters[clusters].get(run.resolve() / "jobs")


def _first_term(row: dict[str, Any], prefix: str) -> float | None:
    return next((value for key, value in row.items() if key.startswith(prefix) and key != "loss/total"), None)


def _death(holder: tuple[str, bool] | None) -> str | None:
    return f"{holder[0]} was killed, or lost its machine" if holder else None


class _Run:
    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)
        jobs = (each for each in path.glob("jobs/*") if each.name.isdecimal())
        self.job = max(jobs, key=lambda each: int(each.name), default=None)

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """That of the latest start, or of a job that was submitted since."""
        files = [self.folder.recipe, *([self.job / "recipe.yaml"] if self.job else [])]
        newest = max(filter(Path.is_file, files), key=lambda each: each.stat().st_mtime, default=None)
        try:
            return read_yaml(newest, typed=True) if newest else {}
        except PermissionError:  # It holds another user's secrets, but a checkpoint has a copy without them.
            saved = checkpoints_in(self.folder.checkpoints)
            return dict(json.loads((saved[max(saved)] / MANIFEST).read_bytes())["recipe"]) if saved else {}

    def logged_error(self) -> str | None:
        """In the last start of the newest log, unless the run has gone on since."""
        logs = [self.folder.path / SWEEP_LOG]
        if self.job is not None:
            pattern = log_path(self.job, "*")
            logs += [self.job / LOG, *pattern.parent.glob(pattern.name)]
        newest = max(filter(Path.is_file, logs), key=lambda each: each.stat().st_mtime, default=None)
        metrics = self.folder.metrics
        if newest is None or (metrics.exists() and metrics.stat().st_mtime > newest.stat().st_mtime):
            return None
        with newest.open("rb") as file:
            file.seek(max(newest.stat().st_size - LOG_TAIL_BYTES, 0))
            found = _ERROR.findall(_NEW_START.split(file.read().decode(errors="replace"))[-1])
        return f"{''.join(found[0])} (in {newest})" if found else None

    def status(self, queue: Queue) -> Status:
        folder = self.folder
        holder = folder.lock.holder()  # first, or a run that ends meanwhile would seem paused
        about, row = folder.about(), folder.last_row(b'"tokens_per_s"')
        found = Status(str(folder.path), checkpoints=list(checkpoints_in(folder.checkpoints)))
        saved, found.steps = max(found.checkpoints, default=0), self.recipe.get("train", {}).get("steps")
        found.step = max(row.get("step", 0), saved)
        found.loss, found.held_out_loss = (
            _first_term(row, "loss/"),
            _first_term(folder.last_row(b'"val/'), "val/"),
        )
        found.tokens_per_s, found.mfu = row.get("tokens_per_s"), row.get("mfu")
        found.error = about.get("failure") or about.get("error")
        reached = saved if saved or holder or found.error else found.step  # its checkpoints may have been deleted
        if holder and holder[1]:
            found.state, found.job = "running", holder[0]
        elif found.steps and reached >= found.steps and not (about.get("failure") or about.get("unscored")):
            found.state, found.error = "finished", None
        elif job := queue.job_of(folder.path, self.recipe):
            found.state, found.job = "running" if job.state == "RUNNING" else "queued", f"job {job.id}"
        else:
            found.error = found.error or self.logged_error() or _death(holder)
            found.state = "failed" if found.error else "paused"
        if found.steps and found.tokens_per_s and found.state != "finished":
            left = found.steps - (found.step if found.state == "running" else saved)
            found.seconds_left = max(left, 0) * row["tokens"] / row["step"] / found.tokens_per_s
        return found


def _speedrun_at(path: Path) -> Status | None:
    """It has a lock while it measures the machine, a plan while it tokenizes, and runs only after that."""

    def by_its_plan(plan: dict[str, Any]) -> Status:
        if plan["hours"] <= (plan["ended_at_hours"] or 0):
            return Status(str(path), "speedrun", "finished", error=plan.get("error"))
        left = max(3600 * plan["hours"] - plan["spent_seconds"], 0)
        return Status(str(path), "speedrun", "paused", error=plan.get("error"), seconds_left=left)

    planned = stored.read_plan(path, by_its_plan)
    if planned is None and not (path / f"{stored.LOCK}.lock").exists():
        return None
    holder, found = FolderLock(path, stored.LOCK).holder(), planned or Status(str(path), "speedrun", "paused")
    if holder and holder[1]:
        found.state, found.job, found.error = "running", holder[0], None
    else:
        found.error = found.error or _death(holder)
        found.state = "failed" if found.error else found.state
    return found


def _sweeps_in(path: Path) -> Iterator[list[Path]]:
    for folder in path, *(path / stage for stage in SPEEDRUN_STAGES):
        if entries := read_index(folder):
            yield [folder / each.folder for each in entries]


#: These are what a damaged or hand-edited file can cause.
_UNREADABLE = (InputError, OSError, ValueError, TypeError, KeyError, AttributeError)


def _unreadable(path: Path, error: Exception) -> Status:
    is_message = isinstance(error, InputError | OSError)
    return Status(str(path), state="unreadable", error=str(error) if is_message else f"a file is damaged: {error!r}")


def _run_at(path: Path, queue: Queue) -> Status:
    try:
        return _Run(path).status(queue)
    except _UNREADABLE as error:
        return _unreadable(path, error)


def _statuses_at(path: Path, queue: Queue, depth: int = SEARCH_DEPTH) -> Iterator[Status]:
    """Yield the rows of a run, a sweep or a speedrun, or else those of the folders below."""
    try:
        sweeps, speedrun = list(_sweeps_in(path)), _speedrun_at(path)
        is_run = (path / "run.json").exists() or (path / "jobs").is_dir() or (path / SWEEP_LOG).exists()
        is_searched = depth > 0 and not (sweeps or speedrun or is_run)
        below = sorted(each for each in path.iterdir() if each.is_dir()) if is_searched else []
    except _UNREADABLE as error:
        yield _unreadable(path, error)
        return
    if speedrun:
        yield speedrun
    for runs in sweeps or ([[path]] if is_run else []):
        own = [_run_at(each, queue) for each in runs]
        if any(each.state == "running" and not str(each.job).startswith("job ") for each in own):
            for each in own:  # a sweep on this machine will come to them
                is_waiting = each.state == "paused" and not (Path(each.path) / "jobs").exists()
                each.state = "queued" if is_waiting else each.state
        yield from own
    for folder in below:
        if not folder.name.startswith("."):
            yield from _statuses_at(folder, queue, depth - 1)


def statuses(paths: Sequence[str], queue: Queue) -> list[Status]:
    """Return a row for each run in or below the paths. Paths without runs, as `runs/*` may match, are passed over."""
    found: dict[Path, Status] = {}
    for path in (Path(each).expanduser() for each in paths):
        require(path.exists(), f"there is no run or sweep folder at {path}")
        for each in _statuses_at(path, queue) if path.is_dir() else ():
            found[Path(each.path).resolve()] = each
    require(
        found or not paths,
        f"{', '.join(paths)} is neither a run's folder nor that of a sweep that has begun, and holds none",
    )
    errors = [f"{each.path}: {each.error}" for each in found.values() if each.state == "unreadable"]
    require(not errors or len(errors) < len(found), "\n".join(errors))
    return list(found.values())


def status_table(found: Sequence[Status]) -> Table:
    def row(each: Status) -> list[str]:
        saved = [f"{step:,}" for step in each.checkpoints]
        return [
            each.path,
            each.state + (f" ({each.job})" if each.job and each.job.startswith("job ") else ""),
            f"{each.step:,}" + (f" of {each.steps:,}" if each.steps else "") if each.kind == "run" else NOTHING,
            number(each.loss, ".4f"),
            number(each.held_out_loss, ".4f"),
            number(each.tokens_per_s, ",.0f"),
            number(each.mfu, ".0%"),
            NOTHING if each.seconds_left is None else str(timedelta(seconds=round(each.seconds_left))),
            " ".join(saved if len(saved) <= 3 else [saved[0], "...", saved[-1], f"({len(saved)})"]) or NOTHING,
        ]

    states = [each.state for each in found if each.kind == "run"] or [each.state for each in found]
    title = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    header = ["run", "state", "step", "loss", "held out", "tokens/s", "MFU", "time left", "checkpoints"]
    return Table(title, header, list(map(row, found)))
