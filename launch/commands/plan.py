import json
import sys
from dataclasses import asdict, replace
from typing import Annotated

import typer

from .arguments import Overrides, RecipeName

ASSUMED_VOCAB_SIZE = 32_768


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(metavar="N", help="GPUs in all; as `ncp submit` would ask for, if unset.")
    ] = None,
    gpu: Annotated[
        str, typer.Option(metavar="TYPE", help="h100, h200, a100, a100-40, b200, l40s and others.")
    ] = "h100",
    mfu: Annotated[float, typer.Option(metavar="SHARE", help="The share of the GPU's peak to assume.")] = 0.45,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """Estimate a recipe's memory, communication and GPU-hours. It needs no GPU and no data.

    Example: ncp plan ncp-8.9b --gpus 64 --gpu h100
    """
    from ...analysis.planning.plan import make_plan
    from ...data.dataset import short_count
    from ...data.shards.corpus import Corpus
    from ...errors import InputError
    from ...train.distributed.memory import GIB
    from ...train.tasks import architecture_from_parent, task_class
    from ..recipe import load_recipe

    loaded = load_recipe(recipe, overrides or [])
    if source := loaded.train.init_from:
        if (architecture := architecture_from_parent(loaded)) is None:
            print(f"{source} is not a folder here, so this is for the recipe's own model section.", file=sys.stderr)
        loaded.model = architecture or loaded.model
    if loaded.model.vocab_size is None:
        try:
            loaded.model.vocab_size = Corpus(replace(loaded.data, mask_documents=False), 0, None).vocab_size
        except InputError:
            loaded.model.vocab_size = ASSUMED_VOCAB_SIZE
            print(f"No shards give model.vocab_size yet, so this is for {ASSUMED_VOCAB_SIZE:,}.", file=sys.stderr)
    if task_class(loaded)(loaded).freezes:
        print("This is the plan for training all of the model; the recipe freezes most of it.", file=sys.stderr)
    gpus = loaded.launch.nodes * loaded.launch.ranks_a_node if gpus is None else gpus
    found = make_plan(loaded, gpus, gpu.lower(), mfu)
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
        ("micro-batches a step", f"{found.micro_batches} of {found.micro_batch_size} x {loaded.data.seq_len}{pieces}"),
        *sizes("memory a GPU", found.memory),
        *sizes("communication a GPU and step", found.communication),
        ("the host's work a step", f"{found.host_seconds:.2g} s"),
        (f"step at {mfu:.0%} MFU", f"{found.step_seconds:.3g} s"),
        ("Muon's share", f"{found.muon_share:.1%}"),
        ("GPU-hours", f"{found.gpu_hours:,.1f}"),
        ("days", f"{found.gpu_hours / gpus / 24:,.2f}"),
    ]
    print(f"{loaded.run.name} on {gpus} x {gpu}")
    for name, value in lines:
        print(f"{name:<30}{value:>18}")
    verdict = "It fits" if found.fits else "It will not fit"
    print(f"{verdict}: a GPU has about {found.usable_memory / GIB:.1f} GiB for tensors.", *found.advice, sep="\n")
