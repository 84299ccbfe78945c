"""The text of a job's sbatch script, from the templates beside this file."""

import re
import shlex
import sys
from pathlib import Path

from ...errors import InputError
from ...settings import require
from ..config import LaunchConfig, Recipe
from .directives import directives, refuse_binding
from .options import SIZE_OPTIONS, overruled_variables, parse, word
from .queue import SCRIPT


def _directive(name: str, value: str | None) -> str:
    """sbatch splits these lines by its own rules, in which a backslash escapes even inside quotes."""
    option = word(name, value)
    require(option.isprintable(), f"sbatch cannot take a line break or a control character, as in {option!r}")
    if value and not re.fullmatch(r"[\w@%+=:,./-]*", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {word(name, value)}\n"


def _srun_options(launch: LaunchConfig) -> list[str]:
    options = parse(launch.srun_options, "launch.srun_options")
    refuse_binding(options, "launch.srun_options")
    for name in SIZE_OPTIONS:
        require(name not in options, f"{name} belongs in launch.options, from where it reaches srun too")
    return [word(name, value) for name, value in options.items()]


def _wrapper(launch: LaunchConfig) -> list[str]:
    try:
        return shlex.split(launch.wrapper or "")
    except ValueError as error:
        raise InputError(f"launch.wrapper cannot be split into words: {error}") from None


def script(recipe: Recipe, job: Path, is_check: bool = False) -> str:
    """`job` is the folder that will hold the script, the log, and the copies of the recipe and the code."""
    launch, options = recipe.launch, directives(recipe, job, is_check)
    values = {
        "job": shlex.quote(str(job)),
        "script": SCRIPT,
        "python": shlex.quote(sys.executable),
        "cpus": launch.cpus_a_rank,
        "srun_options": shlex.join(_srun_options(launch)),
        "wrapper": shlex.join(_wrapper(launch)),
        "setup": "\n".join(launch.setup),
        "checkpoints": shlex.quote(str(Path(str(recipe.run.dir), "checkpoints"))),
        "last_step": recipe.train.last_step,
        "retries": launch.retries,
        "overruled": shlex.join(overruled_variables(options)),
    }
    parts = "start.sh", "check.sh" if is_check else "train.sh"
    template = "".join("\n" + Path(__file__).with_name(part).read_text(encoding="utf-8") for part in parts)
    body = re.sub(r"\{\{(\w+)\}\}", lambda match: str(values[match[1]]), template)
    return "".join(["#!/bin/bash\n", *map(_directive, options, options.values()), body])
