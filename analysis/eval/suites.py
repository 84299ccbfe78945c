"""Suites: lists of lm-eval tasks with their shots and metrics fixed, and the average over them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...settings import at_least, checked, require, suggestion
from ...yaml_files import read_yaml

BUNDLED = Path(__file__).parents[2] / "configs" / "suites"
FORMAT_VERSION = 1


@dataclass
class Benchmark:
    """One row of the results."""

    #: An lm-eval task, group or tag, or a task's YAML file.
    task: str
    #: None keeps the task's own number.
    shots: int | None = None
    #: `METRIC` or `METRIC,FILTER`; None takes the task's first.
    metric: str | None = None
    #: Changes to the config of one of lm-eval's tasks.
    settings: dict[str, Any] = field(default_factory=dict)
    #: The task runs once on each of these subsets of its data set.
    subsets: list[str] = field(default_factory=list)


@dataclass
class _SuiteFile:
    tasks: dict[Any, Any]
    version: int = FORMAT_VERSION


def is_task_file(task: str) -> bool:
    return task.lower().endswith((".yaml", ".yml"))


def bundled_suites() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.yaml"))


def load_suite(name: str) -> tuple[str, dict[str, Benchmark]]:
    """From a bundled name or a file. Returns the suite's name and its rows."""
    names = bundled_suites()
    path = BUNDLED / f"{name}.yaml" if name in names else Path(name).expanduser()
    require(path.is_file(), f"there is no suite {name}{suggestion(name, names)} (bundled: {', '.join(names)})")
    content = read_yaml(path)
    require(content.get("tasks"), f"{path} is not a suite: it needs `tasks:`")
    # Names such as the subset `no` stay text. Only lm-eval's own settings have YAML's types, as in its task files.
    typed_rows = read_yaml(path, typed=True)["tasks"]
    for row, values in content["tasks"].items() if isinstance(typed_rows, dict) else ():
        if isinstance(values, dict) and "settings" in values:
            values["settings"] = typed_rows[row]["settings"]
    try:
        suite = checked(_SuiteFile, content, "")
        require(
            suite.version == FORMAT_VERSION, f"it has format {suite.version}, and this release reads {FORMAT_VERSION}"
        )
        return path.stem, {row: _benchmark(path, row, values) for row, values in suite.tasks.items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _benchmark(path: Path, row: str, values: Any) -> Benchmark:
    found = checked(Benchmark, {"task": row} | values if isinstance(values, dict) else values, f"tasks.{row}")
    require(found.metric and found.shots is not None, f"tasks.{row} must fix both shots and metric")
    at_least(f"tasks.{row}", found, 0, "shots")
    require(len(set(found.subsets)) == len(found.subsets), f"tasks.{row}.subsets names a subset twice")
    return replace(found, task=str(path.parent / Path(found.task).expanduser())) if is_task_file(found.task) else found


def average(figures: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    """With equal weights. The standard error takes the parts as independent."""
    scores, errors = ([each[key] for each in figures] for key in ("score", "stderr"))
    return {
        "score": None if None in scores else math.fsum(scores) / len(scores),
        "stderr": None if None in errors else math.hypot(*errors) / len(errors),
    }
