"""The tables of a comparison."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from ...data.dataset import short_count
from ...train.dotted_keys import setting_text
from ..table import NOTHING, Table, number
from .compare import Result
from .records import COSTS, Group, keys_of
from .sweep_index import RUNGS


def _interval(ends: Sequence[float] | None, form: str) -> str:
    return NOTHING if ends is None else f"{ends[0]:{form}} to {ends[1]:{form}}"


def _shares(group: Result) -> list[str]:
    seeds = len(group["seeds"])
    if group["reached"] == seeds:
        return [number(group[f"{cost}_fraction"], ".1%") for cost in COSTS]
    missed = "never" if group["finished"] == seeds else "not yet"
    return [f"{group['reached']} of {seeds}" if group["reached"] else missed] * len(COSTS)


def _standings(result: Result) -> Table:
    rows = [
        [
            group["name"],
            str(group["finished"]),
            short_count(group["parameters"]),
            short_count(round(group["flops_per_token"])),
            number(group["final_loss"], ".4f"),
            *(
                ["baseline", ""]
                if group["name"] == result["baseline"]
                else [
                    number(group["final_gap"], "+.4f", group["final_gap_std"]),
                    _interval(group["final_gap_interval"], "+.4f"),
                ]
            ),
            *_shares(group),
        ]
        for group in result["groups"]
    ]
    header = [
        "run",
        "seeds",
        "parameters",
        "FLOPs/token",
        "loss",
        "gap ± sd",
        "95% interval",
        "tokens",
        "FLOPs",
        "time",
    ]
    caption = (
        "A gap below 0 is better than the baseline. It is taken seed by seed, and sd is its spread. "
        "Tokens, FLOPs and time are the shares of the baseline's that a run needed to reach the baseline's final loss; "
        "'1 of 3' counts the seeds that did."
    )
    return Table(f"Final held-out loss against {result['baseline']}", header, rows, caption)


def _fits(result: Result) -> list[Table]:
    optima, multipliers = [], []
    for family in result["isoflop"]:
        for each in family["optima"]:
            size, edge = short_count(round(each["parameters"])), each["edge"] or "no"
            optima.append([family["name"], f"{each['budget']:g}", size, f"{each['loss']:.4f}", edge])
        is_baseline = family["name"] == result["baseline"]
        multipliers.append(
            [
                family["name"],
                "baseline" if is_baseline else number(family["compute_multiplier"], ".2f"),
                _interval(family["compute_multiplier_interval"], ".2f"),
                number(family["size_exponent"], ".2f"),
            ]
        )
    caption = "The baseline needs this many times the FLOPs for the same loss. The best size grows as FLOPs^exponent."
    return [
        Table("IsoFLOP optima", ["family", "FLOPs", "parameters", "loss", "at the edge"], optima),
        Table("Compute multiplier", ["family", "multiplier", "95% interval", "size exponent"], multipliers, caption),
    ]


def result_tables(result: Result) -> list[Table]:
    return _fits(result) if "isoflop" in result else [_standings(result)]


def differences_table(result: Result) -> Table:
    rows = [
        [
            each["name"] if index == 0 else "",
            key,
            setting_text(found["baseline"]),
            ", ".join(map(setting_text, found["values"])),
        ]
        for each in result.get("groups") or result["isoflop"]
        for index, (key, found) in enumerate(each["differences"].items())
    ]
    rows = rows or [["none but names and seeds", "", "", ""]]
    return Table("Differences between the recipes", ["run", "key", "baseline", "this run"], rows)


def rungs_table(groups: Sequence[Group]) -> Table:
    present = {group.entry.rung for group in groups}
    return Table("The rungs", ["rung", "model"], [[rung, text] for rung, text in RUNGS.items() if rung in present])


def latest_mean(group: Group, key: str) -> tuple[float, str]:
    """Return the mean over the seeds at the last step where the most seeds have the key, and that step as text."""
    runs, by_step = group.finished or group.runs, defaultdict(list)
    for run in runs:
        for step, value in dict(zip(run.steps(key).tolist(), run.values(key).tolist(), strict=True)).items():
            by_step[step].append(value)
    if not by_step:
        return math.nan, NOTHING
    step = max(by_step, key=lambda step: (len(by_step[step]), step))
    seeds = f", in {len(by_step[step])} of {len(runs)} seeds" * (len(by_step[step]) < len(runs))
    return fmean(by_step[step]), f"step {step:,} of {runs[0].recipe['train.steps']:,}{seeds}"


def scores_table(groups: Sequence[Group]) -> Table:
    rows = []
    for key in sorted(keys_of(groups, "eval/")):
        scores = (latest_mean(group, key) for group in groups)
        rows.append([key.removeprefix("eval/"), *(cell for mean, at in scores for cell in (number(mean, ".4f"), at))])
    header = ["benchmark", *(cell for group in groups for cell in (group.name, "scored at"))]
    caption = "The latest scores, averaged over the seeds. @N marks those on the first N examples of each task."
    return Table("Benchmarks", header, rows, caption)


def _probes_row(group: Group) -> list[str]:
    def probe(name: str) -> float:
        return latest_mean(group, f"probe/{name}")[0]

    return [
        group.name,
        number(probe("codes_used"), ".0%"),
        f"{number(probe('code_perplexity'), '.1f')} of {group.runs[0].recipe['model.codes']}",
        *(number(probe(f"{name}_error"), ".3g") for name in ("forecast", "copy", "mean")),
        *(number(probe(name), ".1%") for name in ("code_accuracy", "copy_code_accuracy")),
        *(number(probe(name) - probe("ntp"), "+.4f") for name in ("ntp_other_concepts", "ntp_no_concepts")),
        latest_mean(group, "probe/ntp")[1],
    ]


def probes_table(groups: Sequence[Group]) -> Table:
    rows = [_probes_row(group) for group in groups if keys_of([group], "probe/")]
    header = ["run", "codes used", "code perplexity", "forecast error", "copy error", "mean error"]
    header += ["code accuracy", "copy accuracy", "added loss: other concepts", "added loss: none", "measured at"]
    caption = (
        "A forecast is worth something if its error is below those of copying the current concept and of the mean "
        "concept. The decoder uses the concepts if its loss rises with another sequence's."
    )
    return Table("Concept probes", header, rows, caption)
