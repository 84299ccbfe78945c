"""What a speedrun adds to the report of its main sweep: how far its verdict holds, its search, and its plan."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from ...analysis.experiments.compare import Result, compare
from ...analysis.experiments.records import Group, load_groups
from ...analysis.experiments.report import build_report
from ...analysis.experiments.verdict import in_words, is_clear, verdict
from ...analysis.table import Table
from ...data.dataset import short_count
from . import design
from .design import ARMS
from .plan import Plan
from .stages import MAIN, SEARCH, final_loss

#: The search's losses by arm and learning rate. A run that diverged has infinity.
Searched = Mapping[str, Mapping[float, float]]


def write_report(plan: Plan, folder: Path) -> tuple[Path, list[str]]:
    """Returns its file, and the verdict."""
    groups, path = load_groups([folder / MAIN]), folder / "report.html"
    notes, tables = additions(plan, folder, groups)
    build_report(groups, ARMS[0], scope=notes, more=tables).write(path, folder / "plots")
    return path, [*verdict(groups, compare(groups, ARMS[0])), *notes]


def additions(plan: Plan, folder: Path, groups: Sequence[Group]) -> tuple[list[str], list[Table]]:
    """Paragraphs to follow the verdict, and tables. `groups` are those of the main sweep."""
    searched: dict[str, dict[float, float]] = {arm: {} for arm in ARMS}
    for group in load_groups([folder / SEARCH]):
        for run in (each for each in group.runs if each.state != "unfinished"):
            searched[str(group.entry.rung)][run.recipe["optim.lr"]] = final_loss(run)
    tokens = (plan.main_steps or 0) * plan.size.tokens_a_step
    scope = (
        f"This is for {short_count(plan.parameters)} parameters and {short_count(tokens)} tokens a run, on "
        f"{plan.machine}. The paper's claim is for 8.9B parameters and trillions of tokens."
    )
    notes = [on_rates(plan.rates, searched, compare(groups, ARMS[0])), scope]
    return notes, [_search_table(plan.rates, searched), plan.table(None)]


def on_rates(rates: Mapping[str, float], searched: Searched, result: Result) -> str:
    """The seeds' intervals do not show what the choice of a rate can do to a gap, but the search does."""
    said = [f"The learning rates are {', '.join(f'{rates[arm]:g} for {in_words(arm)}' for arm in ARMS)}."]
    rises = {}
    for arm in ARMS:
        near = [searched[arm][rate] for rate in design.around_the_best(searched[arm])]
        best, *beside = sorted(near)
        if beside:
            rises[arm] = fmean(beside) - best
    if rises:
        said.append(
            f"In the search, one that was off by a factor of 2 cost an arm up to {max(rises.values()):.3f} of loss, "
            "which the intervals do not cover."
        )
    for group in (each for each in result["groups"] if is_clear(each["final_gap_interval"])):
        if abs(group["final_gap"]) < max(rises.get(arm, 0) for arm in (group["name"], result["baseline"])):
            said.append(f"So the gap of {in_words(group['name'])} may be that of a learning rate.")
    for arm, losses in searched.items():
        if min(losses, key=losses.__getitem__) in (min(losses), max(losses)):
            said.append(f"The best rate of {in_words(arm)} is at an end of those tried, so a better one may exist.")
    return " ".join(said)


def _search_table(rates: Mapping[str, float], searched: Searched) -> Table:
    tried = sorted({rate for each in searched.values() for rate in each})

    def cell(loss: float | None) -> str:
        return "" if loss is None else f"{loss:.4f}" if math.isfinite(loss) else "diverged"

    header = ["arm", *(f"{rate:g}" for rate in tried), "rate of the main runs"]
    rows = [[arm, *(cell(searched[arm].get(rate)) for rate in tried), f"{rates[arm]:g}"] for arm in ARMS]
    caption = (
        "Held-out loss after a short run, on a seed that the main runs do not use. They take the best rate of a "
        "parabola through these, lowered for their greater length."
    )
    return Table("Learning rates", header, rows, caption)
