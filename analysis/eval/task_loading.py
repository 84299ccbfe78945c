"""Finds lm-eval's tasks and loads their data, refusing what runs generated code unless that is asked for."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...extras import needed
from ...settings import require, suggestion
from .suites import Benchmark, bundled_suites, is_task_file, load_suite


class Chosen(NamedTuple):
    #: By name. A suite's rows are named SUITE/ROW.
    benchmarks: dict[str, Benchmark]
    #: The names of each suite's rows.
    suites: dict[str, list[str]]


def choose(suites: Sequence[str], tasks: Sequence[str], shots: int | None = None) -> Chosen:
    require(not isinstance(suites, str) and not isinstance(tasks, str), "suites and tasks are lists of names")
    require(shots is None or tasks, "--shots applies to --task; a suite fixes its own")
    chosen = Chosen({}, {})
    for name, rows in map(load_suite, dict.fromkeys(suites)):
        require(name not in chosen.suites, f"two suites are named {name}")
        chosen.suites[name] = [f"{name}/{row}" for row in rows]
        chosen.benchmarks.update(zip(chosen.suites[name], rows.values(), strict=True))
    for task in dict.fromkeys(tasks):
        name = Path(task).stem if is_task_file(task) else task
        require(name not in chosen.benchmarks, f"two tasks are named {name}")
        chosen.benchmarks[name] = Benchmark(task, shots)
    return chosen


def refuse_untrusted_files(suites: Sequence[str], tasks: Sequence[str], trust_code: bool) -> None:
    """Refuse the task and suite files that a run names, unless they are trusted.

    Any such file can run code, since lm-eval imports a task's functions and renders its templates without a sandbox.
    """
    files = [each for each in suites if each not in bundled_suites()] + list(filter(is_task_file, tasks))
    require(
        trust_code or not files,
        f"the run's benchmark files can run code ({', '.join(files)}). If you trust them, pass --trust-code",
    )


@contextmanager
def blaming(task: str) -> Iterator[None]:
    """A task is a template, a data set and code of its own, and any of them may raise anything."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{task}: {error}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        offline = isinstance(error, ConnectionError) or "offline" in cause.lower() or "connect" in cause.lower()
        advice = "\nFor a machine without a network, run `ncp fetch` on one that has." if offline else ""
        raise InputError(f"the task {task} failed with {cause}{advice}") from error


@contextmanager
def naming_key(key: str) -> Iterator[None]:
    """For benchmarks that a recipe names, where a key stands for the option."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("pass --run-code", f"set {key}=true")) from None


def find_tasks(benchmarks: Mapping[str, Benchmark], task_folder: str | Path | None, run_code: bool) -> Any:
    """Checks their names, and reads none of their data. Returns lm-eval's manager of them."""
    harness = needed("lm_eval.tasks")
    _keep_libraries_quiet()
    # lm-eval would fork a process for each core to bootstrap a standard error, and give all the work to one of them.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    folder = None if task_folder is None else Path(task_folder).expanduser()
    require(folder is None or folder.is_dir(), f"there is no folder {folder}")
    manager = harness.TaskManager(include_path=folder, include_defaults=False)
    if any(None in _configs(each.task, manager.task_index) for each in benchmarks.values()):
        # Reading lm-eval's thousands of files takes seconds.
        manager.task_index.update(_built_in() | manager.task_index)
    index = manager.task_index

    # Before any is loaded, because the code tasks download and try their runner on import.
    for name, each in benchmarks.items():
        if not is_task_file(each.task) and each.task not in index:
            raise InputError(f"lm-eval has no task {each.task}{suggestion(each.task, index)}")
        configs = [*_configs(each.task, index), each.settings]
        _check_code(name, run_code, any(config and config.get("unsafe_code") for config in configs))
        is_single = each.task in index and index[each.task].kind.name == "TASK"
        require(is_single or not (each.settings or each.subsets), f"{name}: settings and subsets need one named task")
    return manager


def load_tasks(
    benchmarks: Mapping[str, Benchmark], task_folder: str | Path | None = None, run_code: bool = False
) -> dict[str, dict[str, Any]]:
    """What lm-eval's `evaluate` takes, for each benchmark. This is where data sets are downloaded."""
    manager = find_tasks(benchmarks, task_folder, run_code)
    if run_code:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"
    return {name: _load(manager, name, each, run_code) for name, each in benchmarks.items()}


def _keep_libraries_quiet() -> None:
    """Both report each load to their makers, even of a local file, and `evaluate` has its own offline switch."""
    from huggingface_hub import constants

    datasets, evaluate = needed("datasets").config, needed("evaluate").config
    datasets.HF_UPDATE_DOWNLOAD_COUNTS = evaluate.HF_UPDATE_DOWNLOAD_COUNTS = False
    evaluate.HF_EVALUATE_OFFLINE = evaluate.HF_EVALUATE_OFFLINE or constants.HF_HUB_OFFLINE or datasets.HF_HUB_OFFLINE


@cache
def _built_in() -> dict[str, Any]:
    from lm_eval.tasks import TaskManager

    return TaskManager().task_index


def _check_code(name: str, run_code: bool, runs_code: bool) -> None:
    require(
        run_code or not runs_code,
        f"{name} runs code that the model writes, with your rights and no sandbox: pass --run-code to allow that",
    )


def _configs(task: str, index: Mapping[str, Any]) -> list[dict[str, Any] | None]:
    """The config of a task and of all that it names, with none of their code imported; None for an unknown name."""
    found: list[dict[str, Any] | None] = []
    seen: set[str] = set()
    waiting: list[Any] = [task]
    if is_task_file(task):
        waiting = [config := _read_task_file(task)]
        seen = {str(config.get("group", config.get("task")))}
    while waiting:
        if isinstance(each := waiting.pop(), dict):
            found.append(each)
            members = each.get("task")
            waiting += [each.get("group"), *(members if isinstance(members, list) else [members])]
        elif isinstance(each, str) and each not in seen:
            seen.add(each)
            if each in index:
                waiting += [index[each].cfg] if index[each].cfg else index[each].tags
            else:
                found.append(None)
    return found


def _read_task_file(task: str) -> dict[str, Any]:
    from lm_eval.tasks.manager import load_yaml

    require(Path(task).expanduser().is_file(), f"there is no task file {task}")
    with blaming(task):
        config = load_yaml(task, resolve_func=False)
    require({"task", "group"} & config.keys(), f"{task} is not an lm-eval task: it has no `task:`")
    return config


def _load(manager: Any, name: str, benchmark: Benchmark, run_code: bool) -> dict[str, Any]:
    def changed(**more: str) -> Any:
        # lm-eval changes a registered task only as a member of a group.
        group = {"group": name, "task": [{**benchmark.settings, **more, "task": benchmark.task}]}
        return manager.load(group)["tasks"][benchmark.task]

    with blaming(name):
        if benchmark.subsets:
            tasks = {f"{benchmark.task}_{each}": changed(dataset_name=each) for each in benchmark.subsets}
            loaded = {"tasks": tasks, "groups": {}}
        elif benchmark.settings:
            loaded = {"tasks": {benchmark.task: changed()}, "groups": {}}
        else:
            loaded = manager.load(benchmark.task)
    require(loaded["tasks"], f"{name} holds no tasks")
    for task in loaded["tasks"].values():
        _check_code(name, run_code, getattr(task, "UNSAFE_CODE", False))
        own = task.get_config("num_fewshot")
        require(
            own != 0 or not benchmark.shots, f"{name} has `num_fewshot: 0`, which in lm-eval means it takes no shots"
        )
        task.set_config("num_fewshot", (own or 0) if benchmark.shots is None else benchmark.shots)
    return loaded
