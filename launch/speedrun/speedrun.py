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
from ...errors import InputError
from ...extras import needed
from ...locking import FolderLock
from ...redaction import redact, safe_print
from ...settings import require
from ...train.monitoring.reporting import say
from ..recipe import load_recipe
from . import design, stored, text
from .machine import UNMEASURED_KEYS, Machine, compiles_on_cpu
from .plan import SPARE_TOKENS, Plan, choose_size
from .report import write_report
from .stages import SEARCH, Stages, Stopped

#: The keys that the user may not override, by their beginnings.
CHOSEN_KEYS = (
    *("run.", "launch.", "adapt.", "draft.", "graft.", "optim.lr", "data.seq_len", "data.paths", "data.sources"),
    *("data.mix", "data.pairs", "data.held_out", "train.steps", "train.tokens", "train.batch_size", "train.init_"),
    *("train.stop_at", "train.start_step", "train.context_parallel", "model.width", "model.ffn_width"),
    *("model.encoder_layers", "model.concept_layers", "model.decoder_layers", "model.routes"),
)
MOST_HOURS = 365 * 24


def _new_plan(hours: float, data: list[str], overrides: list[str], machine: Machine, folder: Path) -> Plan:
    started, vocab_size = time.monotonic(), None
    # Measuring checks the other keys.
    recipe = load_recipe("ncp-laptop", [each for each in overrides if each.startswith(UNMEASURED_KEYS)])
    if text.is_shards(data):
        vocab_size = Corpus(replace(recipe.data, paths=data), 0, recipe.model.vocab_size).vocab_size
    else:
        text.check_text(data, folder)
    recipe.check_benchmarks(with_data=True)
    size, speed, steps = choose_size(machine, 3600 * hours, vocab_size, overrides, say)
    tokens = None if vocab_size else int(1.02 * SPARE_TOKENS * steps * size.tokens_a_step)
    seeds, vocab_size = design.seeds_for(len(machine.workers)), vocab_size or size.vocab_size
    plan = Plan(hours, data, overrides, machine.description, size, vocab_size, speed, seeds, steps, tokens)
    plan.compiles_on_cpu = compiles_on_cpu(machine, size, overrides)
    plan.spent_seconds = time.monotonic() - started
    return plan


def _resumed(hours: float, data: list[str], overrides: list[str], folder: Path) -> Plan | None:
    """Until something is tokenized or trained, another command gets a plan of its own."""
    if (plan := Plan.read(folder)) is None:
        return None
    given = [
        ("--data", redact(plan.data), redact(data)),
        ("the settings", sorted(redact(plan.overrides)), sorted(redact(overrides))),
    ]
    is_same = plan.hours == hours and all(then == now for _, then, now in given)
    if not (is_same or text.has_tokens(folder) or (folder / SEARCH).exists()):
        return None
    for name, then, now in given:
        require(then == now, f"{folder} was begun with {name} {' '.join(then) or 'unset'}: give that, or another --out")
    return replace(plan, hours=hours, data=data, overrides=overrides, error=None)  # The stored plan has no secrets.


def speedrun(
    hours: float, data: Sequence[str], overrides: Sequence[str], folder: Path, price: float | None, dry_run: bool
) -> bool:
    """Returns whether it came to its end."""
    require(0 < hours <= MOST_HOURS, f"--hours must be above 0 and at most {MOST_HOURS:,} (a year), not {hours:g}")
    require(price is None or 0 <= price < math.inf, f"--price is that of one hour of this machine, not {price}")
    for each in overrides:
        require(each.find("=") > 0, f"an override is written key=value, not {each!r}; name the data with --data")
        require(
            not each.startswith(CHOSEN_KEYS),
            f"the speedrun chooses {each.partition('=')[0]} itself; ncp sweep takes any key",
        )
    require(not folder.is_file(), f"--out ({folder}) is a file")
    others = sorted(each.name for each in folder.glob("*") if not each.name.startswith(("speedrun.", ".")))
    require(
        (folder / stored.PLAN).exists() or not others,
        f"{folder} holds other files, such as {others[:1]}: choose another --out",
    )
    data, machine = [each if is_data_set(each) else absolute_path(each) for each in data], Machine.here()

    def planned() -> Plan:
        given = hours, data, list(overrides)
        earlier = _resumed(*given, folder)
        plan = earlier or _new_plan(*given, machine, folder)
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
    lock = FolderLock(folder, stored.LOCK)
    lock.acquire()
    try:
        return _carry_out(planned(), folder, machine)
    finally:
        lock.release()


def _carry_out(plan: Plan, folder: Path, machine: Machine) -> bool:
    stages = Stages(plan, folder, [], machine)
    try:
        stages.tick()
        stages.shards = text.shards_for(plan, folder)
        if plan.main_steps is None:
            stages.search()
        if plan.ended_at_hours is None or plan.hours > plan.ended_at_hours:
            stages.main()
        path, paragraphs = write_report(plan, folder)
    except (Stopped, KeyboardInterrupt):
        say("It is paused. The same command goes on, with the hours that are left.")
        return False
    except InputError as error:
        plan.error = str(error)
        raise
    finally:
        stages.tick()
    safe_print("", *(textwrap.fill(each, 110) + "\n" for each in paragraphs), sep="\n")
    safe_print(f"It took {plan.spent_seconds / 3600:.2f} of {plan.hours:g} hours. The report is {path}")
    return True
