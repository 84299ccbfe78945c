"""What a comparison found, in plain words."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from .compare import Result, compare
from .records import Group
from .scaling import t_quantile

NAMES = {
    "ncp": "NCP",
    "plain": "the plain model",
    "plain-equal-compute": "the plain model of equal compute",
    "plain-routes": "the plain model with routes",
}


def in_words(group: str) -> str:
    return NAMES.get(group, group)


def is_clear(interval: Sequence[float] | None, none: float = 0) -> bool:
    return interval is not None and not interval[0] <= none <= interval[1]


def _on_loss(group: Result, baseline: str) -> str:
    gap, interval, seeds = group["final_gap"], group["final_gap_interval"], group["finished"]
    name, direction = in_words(group["name"]), "lower" if gap < 0 else "higher"
    said = (
        f"{name[0].upper() + name[1:] if group['name'] in NAMES else name} ends with a loss {abs(gap):.4f} {direction}"
    )
    said += f" than {in_words(baseline)}"
    if interval is None:
        return f"{said}. With one seed, that cannot be told from noise."
    noise = "beyond" if is_clear(interval) else "within"
    return (
        f"{said}, which is {noise} the noise of {seeds} seeds (95% interval: {interval[0]:+.4f} to {interval[1]:+.4f})."
    )


def _share(what: str, shares: list[float], is_real: bool) -> str:
    """A share of tokens cannot exceed 1 where all runs are as long, so it is no surer than the gap in loss."""
    mean, count = fmean(shares), len(shares)
    if count == 1:
        return f"{mean:.0%} of the {what}"
    reach = t_quantile(count - 1) * stdev(shares) / math.sqrt(count)
    noise = "beyond" if is_real and is_clear([mean - reach, mean + reach], 1) else "within"
    return f"{mean:.0%} of the {what} (± {reach:.0%}, {noise} the noise)"


def _on_cost(group: Result, runs: list[Result], slowdown: float | None) -> str:
    if (reached := group["reached"]) < len(runs):
        how_often = f"in only {reached} of {len(runs)} seeds" if reached else "in no seed"
        return f"It reached that model's final loss {how_often}, so it shows no saving{_slower(slowdown)}"
    is_real, shares = is_clear(group["final_gap_interval"]), []
    for cost, what in ("token", "tokens"), ("time", "wall time"):
        if group[f"{cost}_fraction"] is not None:
            values = [run[f"{cost}_fraction"] for run in runs]
            shares.append(_share(what, values, is_real or fmean(values) > 1))
    return f"It reached that model's final loss on {' and '.join(shares)}{_slower(slowdown)}" if shares else ""


def _slower(slowdown: float | None) -> str:
    return "." if slowdown is None else f". A token takes it {slowdown:.2f} times as long."


def _slowdown(group: Group, baseline: Group) -> float | None:
    if any(run.unlike(other, "time") for run in group.finished for other in baseline.finished):
        return None
    ours, theirs = (
        fmean(run.spent("time")[-1] / run.spent("token")[-1] for run in each.finished) for each in (group, baseline)
    )
    return ours / theirs


def verdict(groups: Sequence[Group], result: Result) -> list[str]:
    """A paragraph for each group that has finished runs, NCP first. `result` is that of `compare`."""
    by_name, paragraphs = {group.name: group for group in groups}, []
    judged = [each for each in result.get("groups", []) if each["name"] != result["baseline"]]
    for group in sorted(judged, key=lambda each: each["name"] != "ncp"):
        if group["final_gap"] is not None:
            runs = [run for run in result["runs"] if run["group"] == group["name"]]
            slowdown = _slowdown(by_name[group["name"]], by_name[result["baseline"]])
            cost = _on_cost(group, runs, slowdown) if group["finished"] == len(runs) else ""
            paragraphs.append(f"{_on_loss(group, result['baseline'])} {cost}".strip())
    ncp, routes = by_name.get("ncp"), by_name.get("plain-routes")
    if (
        paragraphs
        and ncp
        and routes
        and ncp.finished
        and routes.finished
        and result["baseline"] not in ("ncp", "plain-routes")
    ):
        paragraphs.append("Do concepts add to routes? " + _on_loss(compare([routes, ncp])["groups"][1], routes.name))
    return paragraphs
