"""From a budget to a verdict."""

import math
import shutil
import textwrap
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...data.config import absolute_path, is_data_set
from ...data.shards.corpus import Corpus
from ...data.shards.listing import names_shards
from ...data.shards.manifest import read_manifest
from ...data.tokenize.documents import Selection, find_inputs
from ...extras import needed
from ...locking import FolderLock
from ...settings import require
from ...train.monitoring.reporting import say
from ..commands.tokenize import tokenize
from ..recipe import load_recipe
from . import design
from .machine import Machine
from .plan import FILE, SPARE_TOKENS, Plan, choose_size
from .stages import Stages, Stopped

FINEWEB_EDU, SUBSETS = (
    "hf:HuggingFaceFW/fineweb-edu",
    {9e9: "sample-10BT", 9e10: "sample-100BT", math.inf: "sample-350BT"},
)
#: The keys that the user may not override, by their beginnings.
CHOSEN_KEYS = (
    *("run.", "launch.", "adapt.", "draft.", "graft.", "optim.lr", "data.seq_len", "data.paths", "data.sources"),
    *("data.mix", "data.pairs", "data.held_out", "train.steps", "train.tokens", "train.batch_size", "train.init_"),
    *("train.stop_at", "train.start_step", "train.context_parallel", "model.width", "model.ffn_width"),
    *("model.encoder_layers", "model.concept_layers", "model.decoder_layers", "model.routes"),
)


def _new_plan(hours: float, data: list[str], overrides: list[str], machine: Machine, folder: Path) -> Plan:
    started, vocab_size = time.monotonic(), None
    if data and all(map(names_shards, data)):
        recipe = load_recipe(
            "ncp-laptop", [each for each in overrides if each.startswith(("data.", "model.vocab_size="))]
        )
        vocab_size = Corpus(replace(recipe.data, paths=data), 0, recipe.model.vocab_size).vocab_size
    elif data:
        find_inputs(data, Selection(), str(folder))
    else:
        needed("datasets")
    size, speed, steps = choose_size(machine, 3600 * hours, vocab_size, overrides, say)
    tokens = None if vocab_size else int(1.02 * SPARE_TOKENS * steps * size.tokens_a_step)
    seeds, vocab_size = design.seeds_for(len(machine.workers)), vocab_size or size.vocab_size
    plan = Plan(hours, data, overrides, machine.description, size, vocab_size, speed, seeds, steps, tokens)
    plan.spent_seconds = time.monotonic() - started
    return plan


def _resumed(plan: Plan, hours: float, data: list[str], overrides: list[str], folder: Path) -> Plan:
    for name, then, now in ("--data", plan.data, data), ("the settings", sorted(plan.overrides), sorted(overrides)):
        require(then == now, f"{folder} was begun with {name} {' '.join(then) or 'unset'}: give that, or another --out")
    plan.hours = hours
    return plan


def _shards(plan: Plan, folder: Path) -> list[str]:
    if plan.tokens_to_make is None:
        return plan.data
    out = folder / "shards"
    if not ((manifest := read_manifest(str(out))) and manifest.finished):
        subset = None if plan.data else next(name for most, name in SUBSETS.items() if plan.tokens_to_make <= most)
        options = {"train_vocab": plan.vocab_size, "max_tokens": plan.tokens_to_make, "subset": subset}
        tokenize(plan.data or [FINEWEB_EDU], str(out), held_out=0.02, **options)  # type: ignore[arg-type]
    return [str(out)]


def speedrun(
    hours: float, data: Sequence[str], overrides: Sequence[str], folder: Path, price: float | None, dry_run: bool
) -> bool:
    """Returns whether it came to its end."""
    require(0 < hours < math.inf, f"--hours must be above 0, not {hours}")
    require(price is None or 0 <= price < math.inf, f"--price is that of one hour of this machine, not {price}")
    for text in overrides:
        require(text.find("=") > 0, f"an override is written key=value, not {text!r}; name the data with --data")
        require(
            not text.startswith(CHOSEN_KEYS),
            f"the speedrun chooses {text.partition('=')[0]} itself; ncp sweep takes any key",
        )
    require(not folder.is_file(), f"--out ({folder}) is a file")
    others = sorted(each.name for each in folder.glob("*") if not each.name.startswith(("speedrun.", ".")))
    require(
        (folder / FILE).exists() or not others,
        f"{folder} holds other files, such as {others[:1]}: choose another --out",
    )
    data, machine = [each if is_data_set(each) else absolute_path(each) for each in data], Machine.here()

    def planned() -> Plan:
        earlier = Plan.read(folder)
        given = hours, data, list(overrides)
        plan = _resumed(earlier, *given, folder) if earlier else _new_plan(*given, machine, folder)
        print(plan.table(price).text(), flush=True)
        if earlier:
            say(f"{plan.spent_seconds / 3600:.2f} hours of it are spent.")
        else:
            free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
            require(plan.disk_bytes <= free, f"the disk of {folder} has only {free / 1e9:,.2f} GB free")
        return plan

    if dry_run:
        planned()
        return True
    for module in "matplotlib", "scipy":  # for the report, hours from now
        needed(module)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FolderLock(folder, "speedrun")
    lock.acquire()
    try:
        return _carry_out(planned(), folder, machine)
    finally:
        lock.release()


def _carry_out(plan: Plan, folder: Path, machine: Machine) -> bool:
    stages = Stages(plan, folder, [], machine)
    try:
        stages.tick()
        stages.shards = _shards(plan, folder)
        if plan.main_steps is None:
            stages.search()
        if plan.ended_at_hours is None or plan.hours > plan.ended_at_hours:
            stages.main()
        path, paragraphs = stages.report()
    except (Stopped, KeyboardInterrupt):
        say("It is paused. The same command goes on, with the hours that are left.")
        return False
    finally:
        stages.tick()
    print("", *(textwrap.fill(each, 110) + "\n" for each in paragraphs), sep="\n")
    print(f"It took {plan.spent_seconds / 3600:.2f} of {plan.hours:g} hours. The report is {path}")
    return True
