"""A job's #SBATCH lines: those that follow from the recipe, overridden by launch.options."""

import os
import re
from dataclasses import replace
from pathlib import Path

from ...settings import require
from ..config import LaunchConfig, Recipe
from .options import BINDING_OPTIONS, GPU_OPTIONS, UNUSABLE, Options, gpu_requests
from .queue import LOG

CHECK_MINUTES = 30


def refuse_binding(options: Options, key: str) -> None:
    for name in BINDING_OPTIONS:
        require(
            options.get(name, "none") in ("none", "verbose,none"),
            f"{key} cannot hold {name}: each rank must see all the job's GPUs on its node. Set launch.gpus",
        )


def _check(recipe: Recipe) -> None:
    launch, given = recipe.launch, recipe.launch.sbatch_options
    refuse_binding(given, "launch.options")
    for name, reason in UNUSABLE.items():
        require(name not in given, f"launch.options cannot hold {name}: {reason}")
    # TERM to the script alone would end it, and give the ranks no time to save.
    require(
        re.fullmatch(r"([RB]+:)?((SIG)?USR1|10)(@\d+)?|(R:)?((SIG)?TERM|15)(@\d+)?", given.get("--signal", "10") or ""),
        f"launch.options: the job would not save on --signal={given.get('--signal')}; use B:USR1@SECONDS",
    )
    gpus, ranks = launch.gpus_a_node, launch.ranks_a_node
    require(
        "--cpus-per-gpu" not in given or (gpus and "--cpus-per-task" not in given),
        "launch.options: --cpus-per-gpu needs GPUs, and cannot go with --cpus-per-task",
    )
    cause = ", as launch.options sets them" if given.keys() & {"--ntasks", "--ntasks-per-node", *GPU_OPTIONS} else ""
    require(not gpus or ranks <= gpus, f"launch.nproc ({ranks}) is above launch.gpus ({gpus}){cause}")
    world = launch.nodes * ranks
    require(
        world % recipe.train.shards_among(world) == 0,
        f"train.shard_size ({recipe.train.shard_size}) must divide the job's {world} ranks",
    )
    recipe.check_ranks_before_start(world)


def _gpus(launch: LaunchConfig) -> Options:
    """launch.gpus holds unless an option gives a number of GPUs, and launch.gpu_type unless it gives a kind."""

    def request(name: str, kind: str, count: int) -> str:
        return ":".join(filter(None, ["gpu" if name == "--gres" else "", kind or launch.gpu_type, str(count)]))

    given = launch.sbatch_options
    options: Options = {}
    for name in GPU_OPTIONS:
        if requests := {text: request(name, kind, count) for text, kind, count in gpu_requests(given, name)}:
            options[name] = ",".join(requests.get(text, text) for text in str(given[name]).split(","))
    if list(options) == ["--gpus"]:  # alone, it lets Slurm spread them unevenly
        options["--gpus-per-node"] = request("--gpus-per-node", gpu_requests(given, "--gpus")[0][1], launch.gpus_a_node)
    elif not options and launch.gpus_a_node:
        options["--gres"] = ",".join(filter(None, [request("--gres", "", launch.gpus_a_node), given.get("--gres")]))
    return options


def _warning_seconds(launch: LaunchConfig) -> int:
    if launch.time is None and (site_limit := os.environ.get("SBATCH_TIMELIMIT")):
        launch = replace(launch, options=[f"--time={site_limit}", *launch.options])
    return launch.warning_seconds


def directives(recipe: Recipe, job: Path, is_check: bool = False) -> Options:
    _check(recipe)
    launch, given = recipe.launch, recipe.launch.sbatch_options
    gpus = _gpus(launch)
    values = {
        "--job-name": recipe.run.name,
        "--nodes": launch.nodes,
        "--ntasks-per-node": launch.ranks_a_node,
        "--cpus-per-task": None if "--cpus-per-gpu" in given else launch.cpus_a_rank,
        **gpus,
        "--partition": launch.partition,
        "--account": launch.account,
        "--time": launch.time,
        "--output": str(job / LOG).replace("%", "%%"),
        "--open-mode": "append",
    }
    options: Options = {name: str(value) for name, value in values.items() if value is not None}
    options |= {"--requeue": None, "--signal": f"B:USR1@{_warning_seconds(launch)}"} | given | gpus
    for name in options.keys() & {"--output", "--error"}:  # absolute, so that the log can be named from anywhere
        folder = str(Path(given.get("--chdir") or "").absolute()).replace("%", "%%")
        options[name] = path = os.path.join(folder, options[name] or "")
        require("\\" not in path, f"Slurm cannot write a log to {path}, which has a backslash")
    if is_check:
        options |= {"--job-name": f"{options['--job-name']}-check", "--no-requeue": None}
        del options["--signal"]
        if not 0 < (launch.limit_seconds or 0) <= 60 * CHECK_MINUTES:
            options["--time"] = str(CHECK_MINUTES)
            options.pop("--time-min", None)
    if "--no-requeue" in options:
        del options["--requeue"]
    return options
