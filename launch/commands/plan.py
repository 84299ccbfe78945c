import json
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from typing import TYPE_CHECKING, Annotated

import typer

from ...errors import InputError
from ...redaction import safe_print
from ...settings import check_gpus, require
from .arguments import Overrides, TrustRecipe, with_trust

if TYPE_CHECKING:
    from ...analysis.planning.plan import Plan
    from ..config import Recipe
    from ..sweep.planner import Planner

ASSUMED_VOCAB_SIZE = 32_768


def plan(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A recipe or a sweep: a bundled name, a YAML file or a run folder.")
    ],
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(metavar="N", help="GPUs in all; as `ncp submit` would ask for, if unset.")
    ] = None,
    gpu: Annotated[
        str, typer.Option(metavar="TYPE", help="h100, h200, a100, a100-40, b200, l40s, rtx-4090 and others.")
    ] = "h100",
    mfu: Annotated[float, typer.Option(metavar="SHARE", help="The share of the GPU's peak to assume.")] = 0.45,
    network: Annotated[
        float | None,
        typer.Option(
            metavar="GBPS", help="Gigabits a second into each node, over all its links; as usual for the GPU, if unset."
        ),
    ] = None,
    price: Annotated[float | None, typer.Option(metavar="P", help="Of one GPU for an hour, to print the cost.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
    trust_code: TrustRecipe = False,
) -> None:
    """Estimate a recipe's or a sweep's memory, communication and GPU-hours. It needs no GPU and no data.

    Example: ncp plan ncp-8.9b --gpus 64 --gpu h100 --network 400
    """
    from ..recipe import is_sweep, load_recipe

    _assumed_vocab_size.cache_clear()
    check_gpus(1 if gpus is None else gpus)
    require(price is None or 0 <= price < math.inf, f"--price is that of one GPU for one hour, not {price}")
    overrides = with_trust(overrides, trust_code)
    loaded = None if is_sweep(recipe) else load_recipe(recipe, overrides, trust_code=trust_code)
    # These import PyTorch, which bad input need not wait for.
    from ...analysis.planning.plan import make_plan
    from ...data.dataset import short_count
    from ...train.distributed.memory import GIB
    from ...train.dotted_keys import setting_text
    from ..sweep.planner import Planner

    def plan_of(loaded: "Recipe") -> "Plan":
        return make_plan(loaded, _gpus(loaded, gpus), gpu.lower(), mfu, network, loaded.launch.ranks_a_node)

    if loaded is None:
        planner = Planner(recipe, overrides, vocab_size_of=_vocab_size, trust_code=trust_code)
        _plan_sweep(planner, plan_of, gpus, gpu.lower(), price, as_json)
        return
    loaded = _settled(loaded)
    gpus, found = _gpus(loaded, gpus), plan_of(loaded)
    if as_json:
        print(json.dumps(asdict(found), indent=1))
        return

    def sizes(title: str, parts: dict[str, float]) -> list[tuple[str, str]]:
        entries = {title: sum(parts.values())} | {f"  {name}": size for name, size in parts.items() if size}
        return [(name, f"{size / GIB:,.2f} GiB") for name, size in entries.items()]

    pieces = f" / {degree}" if (degree := loaded.train.context_parallel) > 1 else ""
    lines = [
        ("parameters", f"{found.parameters:,}"),
        ("FLOPs a token", f"{found.flops_per_token:.4g}"),
        ("tokens", short_count(found.tokens)),
        ("replicas", str(gpus // found.shard_size)),
        ("train.shard_size", str(found.shard_size)),
        ("train.reshard", setting_text(found.reshard)),
        ("micro-batches a step", f"{found.micro_batches} of {found.micro_batch_size} x {loaded.data.seq_len}{pieces}"),
        *sizes("memory a GPU", found.memory),
        *sizes("communication a GPU and step", found.communication),
        ("the host's work a step", f"{found.host_seconds:.2g} s"),
        ("waiting for communication", f"{found.communication_seconds:.2g} s"),
        ("step", f"{found.step_seconds:.3g} s"),
        ("Muon's share", f"{found.muon_share:.1%}"),
        ("GPU-hours", f"{found.gpu_hours:,.1f}"),
        ("days", f"{found.gpu_hours / gpus / 24:,.2f}"),
        *([] if price is None else [("cost", f"{found.gpu_hours * price:,.2f}")]),
    ]
    safe_print(f"{loaded.run.name} on {gpus} x {gpu}")
    for name, value in lines:
        print(f"{name:<30}{value:>18}")
    verdict = "It fits" if found.fits else "It will not fit"
    safe_print(f"{verdict}: a GPU has about {found.usable_memory / GIB:.1f} GiB for tensors.", *found.advice, sep="\n")
    _print_assumptions(found)


def _print_assumptions(found: "Plan") -> None:
    print("Parameters, FLOPs and bytes of communication are counted. Memory and times are estimates, which assume:")
    for line in found.assumptions:
        print(f"  {line}")


def _gpus(recipe: "Recipe", given: int | None) -> int:
    return recipe.launch.nodes * recipe.launch.ranks_a_node if given is None else given


def _vocab_size(recipe: "Recipe") -> int:
    from ...data.shards.corpus import Corpus

    try:
        return recipe.model.vocab_size or Corpus(replace(recipe.data, mask_documents=False), 0, None).vocab_size
    except InputError:
        return _assumed_vocab_size()


@cache
def _assumed_vocab_size() -> int:
    print(f"No shards give model.vocab_size yet, so this is for {ASSUMED_VOCAB_SIZE:,}.", file=sys.stderr)
    return ASSUMED_VOCAB_SIZE


def _settled(recipe: "Recipe") -> "Recipe":
    """With the architecture that the run will have."""
    from ...train.tasks import architecture_from_parent, task_class

    if source := recipe.train.init_from:
        if (architecture := architecture_from_parent(recipe)) is None:
            safe_print(
                f"{source} is not a folder here, so this is for the recipe's own model section.", file=sys.stderr
            )
        recipe.model = architecture or recipe.model
    recipe.model.vocab_size = _vocab_size(recipe)
    if task_class(recipe)(recipe).freezes:
        print("This is the plan for training all of the model; the recipe freezes most of it.", file=sys.stderr)
    return recipe


def _plan_sweep(
    planner: "Planner",
    plan_of: Callable[["Recipe"], "Plan"],
    gpus: int | None,
    gpu: str,
    price: float | None,
    as_json: bool,
) -> None:
    """Each run has that many GPUs."""
    from ...analysis.table import Table
    from ...data.dataset import short_count
    from ...train.distributed.memory import GIB, total

    runs = planner.runs()
    seeds = Counter(run.entry.group for run in runs)
    plans = {}
    for group, run in {run.entry.group: run for run in runs}.items():
        recipe = replace(run.recipe, model=planner.architecture(run.recipe))
        plans[group], count = plan_of(recipe), _gpus(recipe, gpus)
    hours = sum(each.gpu_hours * seeds[group] for group, each in plans.items())
    if as_json:
        groups = [{"name": group, "runs": seeds[group], **asdict(each)} for group, each in plans.items()]
        print(json.dumps({"gpu_hours": hours, "groups": groups}, indent=1))
        return
    rows = [
        [
            *(group, str(seeds[group]), short_count(each.parameters), short_count(each.tokens)),
            *(f"{total(each.memory) / GIB:,.1f}", "yes" if each.fits else "no", f"{each.gpu_hours:,.2f}"),
        ]
        for group, each in plans.items()
    ]
    header = ["group", "runs", "parameters", "tokens", "GiB a GPU", "fits", "GPU-hours a run"]
    print(Table(f"{len(runs)} runs, each on {count} x {gpu}", header, rows).text())
    print(f"{hours:,.1f} GPU-hours in all" + ("." if price is None else f", which cost {hours * price:,.2f}."))
    for group, each in plans.items():
        for line in each.advice:
            safe_print(f"{group}: {line}")
    _print_assumptions(plans[group])
