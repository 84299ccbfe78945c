"""Judges runs against a baseline, by their held-out next-token loss alone. The result is what `--json` prints."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from statistics import fmean, stdev, variance
from typing import Any

import numpy as np

from ...redaction import redact
from ...settings import require
from ...train.dotted_keys import described
from .records import COSTS, LOSS, Group, Run, choose, differences, require_comparable
from .scaling import fit_multiplier, fit_optimum, size_exponent, t_quantile

FORMAT_VERSION = 1
Result = dict[str, Any]


def cost_to_reach(target: float, losses: np.ndarray, costs: np.ndarray) -> float | None:
    """Where the straight lines between validations first reach the target."""
    reached = np.flatnonzero(losses <= target)
    if not len(reached):
        return None
    at = reached[0]
    if at == 0 or not math.isfinite(losses[at - 1]):
        return float(costs[at])
    return float(np.interp(target, losses[[at, at - 1]], costs[[at, at - 1]]))


def gap_over_seeds(losses: dict[int, float], baseline: dict[int, float]) -> Result:
    """Both map seeds to final losses. Runs of one seed read the same batches, so their gap is the least noisy."""
    if not losses or not baseline:
        return {"final_gap": None, "final_gap_std": None, "final_gap_interval": None}
    spread = reach = None
    if losses.keys() <= baseline.keys():
        gaps = [loss - baseline[seed] for seed, loss in losses.items()]
        gap = fmean(gaps)
        if len(gaps) > 1:
            spread = stdev(gaps)
            reach = t_quantile(len(gaps) - 1) * spread / math.sqrt(len(gaps))
    else:
        sides = list(losses.values()), list(baseline.values())
        gap = fmean(sides[0]) - fmean(sides[1])
        if min(map(len, sides)) > 1 and (spread := math.sqrt(sum(map(variance, sides)))):
            parts = [variance(side) / len(side) for side in sides]
            freedom = sum(parts) ** 2 / sum(part**2 / (len(side) - 1) for part, side in zip(parts, sides, strict=True))
            reach = t_quantile(freedom) * math.sqrt(sum(parts))  # Welch's
    interval = None if reach is None else [gap - reach, gap + reach]
    return {"final_gap": gap, "final_gap_std": spread, "final_gap_interval": interval}


def _final_losses(group: Group) -> dict[int, float]:
    return {run.seed: float(run.values(LOSS)[-1]) for run in group.finished}


def _judge_run(run: Run, group: Group, baselines: list[Run]) -> Result:
    """Against the baseline's run of the same seed, or else the mean of its runs."""
    against = [each for each in baselines if each.seed == run.seed] or baselines
    target, losses = float(np.mean([each.values(LOSS)[-1] for each in against])), run.values(LOSS)
    is_final = run.final_loss is not None and against[0].state == "finished"
    result = {"name": run.name, "path": str(run.path), "group": group.name, "seed": run.seed, "state": run.state}
    result |= {"final_loss": run.final_loss, "target_loss": target}
    result["final_gap"] = float(losses[-1] - target) if is_final else None
    for cost in COSTS:
        whole = fmean(each.spent(cost)[-1] for each in against)
        spent = whole if run in against else cost_to_reach(target, losses, run.spent(cost))
        is_fair = run in against or not any(run.unlike(each, cost) for each in against)
        result[f"{cost}_fraction"] = spent / whole if spent is not None and is_fair else None
    result["reached"] = run in against or bool((losses <= target).any())
    result["changes"] = [asdict(change) for change in run.history.changes]
    result["reached_by_first_validation"] = bool(run not in against and len(losses) and losses[0] < target)
    return result


def _judge_group(group: Group, baseline: Group, judged: list[Result]) -> Result:
    losses, about = _final_losses(group), group.runs[0].about
    result: Result = {"name": group.name, "rung": group.entry.rung, "seeds": [run.seed for run in group.runs]}
    result |= {"finished": len(losses), "parameters": about["parameters"]}
    result["flops_per_token"] = group.runs[0].flops_per_token()
    result["final_loss"] = fmean(losses.values()) if losses else None
    result["final_loss_std"] = stdev(losses.values()) if len(losses) > 1 else None
    result |= gap_over_seeds(losses, _final_losses(baseline))
    # A mean over the seeds that happened to get there would flatter the group.
    result["reached"] = sum(each["reached"] for each in judged)
    for key in (f"{cost}_fraction" for cost in COSTS):
        result[key] = None if None in (shares := [each[key] for each in judged]) else fmean(shares)
    return result | {"differences": differences(baseline.runs[0], group.runs)}


def _notes_on_cost(group: Group, baselines: list[Run]) -> list[str]:
    pairs = [(run, other) for run in group.runs if run not in baselines for other in baselines]
    for cost, lacking in ("token", "shares"), ("time", "share of time"):
        if reason := next(filter(None, (run.unlike(other, cost) for run, other in pairs)), None):
            return [f"{group.name} has no {lacking}: {reason}."]
    inherited = group.runs[0].history.inherited
    if inherited.since:
        return [f"The costs of {group.name} count from {inherited.since}, whose own is not known."]
    if group.runs[0].recipe["train.init_from"]:
        return [f"The costs of {group.name} include those of the run that it started from."]
    return []


def _against_baseline(groups: Sequence[Group], wanted: str | None) -> Result:
    name = choose([group.name for group in groups], wanted)
    baseline = next(group for group in groups if group.name == name)
    baselines = baseline.finished or [run for run in baseline.runs if len(run.values(LOSS)) and run.state != "diverged"]
    require(baselines, f"the baseline, {name}, has no finite held-out loss so far")
    result: Result = {"baseline": name, "groups": [], "runs": [], "notes": []}
    for group in groups:
        judged = [_judge_run(run, group, baselines) for run in group.runs]
        result["groups"].append(_judge_group(group, baseline, judged))
        result["runs"] += judged
        result["notes"] += _notes_on_cost(group, baselines)
        if any(each["reached_by_first_validation"] for each in judged):
            result["notes"].append(f"{group.name} was there by its first validation, so its shares are upper bounds.")
    if not baseline.finished:
        result["notes"].append("The baseline is unfinished, so the shares are those of its latest validation.")
    return result


def _isoflop(groups: Sequence[Group], wanted: str | None) -> Result:
    points: dict[str, dict[float, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    first_runs: dict[str, Run] = {}
    for group in groups:
        for run in group.finished:
            family, budget = str(group.entry.family), float(group.entry.budget or 0)
            points[family][budget].append((run.about["parameters"], float(run.values(LOSS)[-1])))
            first_runs.setdefault(family, run)
    require(points, "no run of the IsoFLOP grid has finished")
    name = choose(list(points), wanted)
    optima = {
        family: [fit_optimum(budget, *zip(*budgets[budget], strict=True)) for budget in sorted(budgets)]
        for family, budgets in points.items()
    }
    families, notes = [], []
    for family, found in optima.items():
        multiplier = None if family == name else fit_multiplier(optima[name], found)
        families.append(
            {
                "name": family,
                "optima": [asdict(each) | {"runs": points[family][each.budget]} for each in found],
                "size_exponent": size_exponent(found),
                "compute_multiplier": multiplier and multiplier.value,
                "compute_multiplier_interval": multiplier and list(multiplier.interval),
                "rests_on_edge": any(each.edge for each in (*found, *optima[name])),
                "differences": differences(first_runs[name], [first_runs[family]]),
            }
        )
        notes += [
            f"At {each.budget:g} FLOPs the optimum of {family} lies at the grid's edge: add sizes beyond the "
            f"{each.edge}. Its loss there, and any multiplier, may be off by more than the interval."
            for each in found
            if each.edge
        ]
        if family != name and multiplier is None:
            notes.append(f"{family} has no multiplier: that takes two budgets each, and a loss that falls with them.")
        if multiplier and multiplier.extrapolated:
            notes.append(f"{family} and {name} have no loss in common, so the multiplier is extrapolated.")
    return {"baseline": name, "isoflop": families, "notes": notes}


def change_notes(runs: Sequence[Run]) -> list[str]:
    """A run's recipe shows only its latest settings."""
    notes = []
    for run in runs:
        for step, changes in groupby(run.history.changes, lambda change: change.step):
            listed = described({change.key: (change.before, change.after) for change in changes})
            notes.append(f"{run.name} was changed after step {step:,}: {'; '.join(listed)}.")
    return notes


def compare(groups: Sequence[Group], baseline: str | None = None) -> Result:
    """The baseline is the first group, or in an IsoFLOP grid the first family, unless one is named."""
    runs = [run for group in groups for run in group.runs]
    require_comparable(runs)
    families = [group.entry.family for group in groups]
    is_grid = all(families) and len(set(families)) < len(families)
    result = (_isoflop if is_grid else _against_baseline)(groups, baseline)
    for state in "unfinished", "diverged":
        if names := [run.name for run in runs if run.state == state]:
            result["notes"].append(f"Left out of final losses as {state}: {', '.join(names)}.")
    result["notes"] += change_notes(runs)
    return redact({"version": FORMAT_VERSION, **result})
