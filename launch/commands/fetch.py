import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...errors import InputError
from ...redaction import safe_print
from ...settings import require
from .arguments import Overrides
from .model_arguments import RunCode, Suites, TaskFolder, Tasks, TrustCode

if TYPE_CHECKING:
    from ..config import Recipe

HEADER = "# Written by `ncp fetch`, which replaces it when it runs again.\n"


def fetch(
    recipe: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help="A bundled name, or a YAML file.")] = None,
    overrides: Overrides = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy the recipe's remote shards here, with a recipe for them.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option("--model", metavar="MODEL", help="A model, with its tokenizer. Repeatable.")
    ] = None,
    suite: Suites = None,
    task: Tasks = None,
    task_folder: TaskFolder = None,
    run_code: RunCode = False,
    trust_code: TrustCode = False,
) -> None:
    """Download what a recipe or an evaluation needs, for machines without a network that share this one's files.

    Example: ncp fetch --model allenai/Olmo-3-1025-7B --suite choice
    """
    from ...analysis.eval.task_loading import choose, load_tasks
    from ..recipe import load_recipe

    require(recipe or model or suite or task, "name a recipe, or a --model, --suite or --task")
    require(recipe or not data, "--data needs a recipe")
    loaded = None if recipe is None else load_recipe(recipe, overrides or [], run_code=False, trust_code=trust_code)
    if benchmarks := choose(suite or [], task or []).benchmarks:
        for name, each in load_tasks(benchmarks, task_folder, run_code).items():
            safe_print(f"task {name}: {sum(len(part.eval_docs) for part in each['tasks'].values()):,} examples")
    for name in model or []:
        _fetch_model(name, trust_code)
    if loaded is not None:
        if loaded.train.init_from:
            _fetch_model(loaded.train.init_from, trust_code or loaded.train.trust_code)
        _fetch_tokenizer(loaded.data.tokenizer)
        _fetch_pairs_and_benchmarks(loaded)
        try:
            _fetch_shards(loaded, data and data.expanduser().absolute())
        except OSError as error:
            raise InputError(f"cannot write in {data}: {error}") from None
    print("On the machines without a network, set HF_HUB_OFFLINE=1, and HF_HOME as it is here.")


def _fetch_model(name: str, trust_code: bool) -> None:
    from ...model.storage.loading import open_model

    stored = open_model(name, trust_code)
    safe_print(f"model {name}: {stored.path}")
    _fetch_tokenizer(stored.tokenizer)


def _fetch_tokenizer(name: str | None) -> None:
    from ...data.tokenize.tokenizer_files import is_hub_name, load_tokenizer

    if name and is_hub_name(name):
        safe_print(f"tokenizer {name}: {load_tokenizer(name).size:,} ids")


def _fetch_pairs_and_benchmarks(recipe: "Recipe") -> None:
    from ...data.pairs.reading import Notes, inputs_of

    for name, pairs in recipe.data.pairs.items():
        for each in inputs_of(pairs, Notes()):
            safe_print(f"pairs {name}: {each.name}")
    recipe.check_benchmarks(with_data=True)
    if names := recipe.eval.suites + recipe.eval.tasks + recipe.adapt.suites + recipe.adapt.tasks:
        safe_print(f"benchmarks: {', '.join(names)}")


def _fetch_shards(recipe: "Recipe", folder: Path | None) -> None:
    from rich.progress import Progress

    from ...data.remote.download import Download
    from ...files import write_whole
    from ..recipe import resolved_yaml

    download = Download(recipe.data, recipe.adapt.general)
    total = sum(download.sizes.values())
    amount = f"{len(download.sizes):,} files, {total / 1e9:,.2f} GB"
    if not download.needs_network:
        print("shards: none are remote")
        return
    if folder is None:
        safe_print(
            f"shards: NOT fetched ({amount}). Training reads them over the network, unless --data DIR copies them."
        )
        return
    file = folder / f"{Path(str(recipe.run.name)).name}.yaml"
    require(not file.exists() or file.read_bytes().startswith(HEADER.encode()), f"{file} is in the way")
    with Progress(transient=True, disable=not sys.stdout.isatty()) as progress:
        bar = progress.add_task("Copying shards", total=total)
        for size in download.copy(folder):
            progress.advance(bar, size)
    data, general = download.local_configs(folder)
    local = replace(recipe, data=data, adapt=replace(recipe.adapt, general=general))
    write_whole(file, HEADER + resolved_yaml(local))
    safe_print(f"shards: {amount}, in {folder}. Train on them with the recipe {file}")
