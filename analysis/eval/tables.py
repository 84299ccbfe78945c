"""The results of an evaluation as tables."""

from typing import Any

from ..table import NOTHING, Table, number

Results = dict[str, Any]


def _losses(losses: Results) -> Table:
    rows = [
        [
            name,
            f"{each['tokens']:,}",
            number(each["loss"], ".4f", each["loss_stderr"]),
            number(each["perplexity"], ".2f"),
            number(each["bits_per_byte"], ".4f", each["bits_per_byte_stderr"]),
        ]
        for name, each in losses.items()
    ]
    return Table("Loss", ["data", "tokens", "loss", "perplexity", "bits per byte"], rows)


def _by_position(losses: Results) -> Table:
    spans = {
        name: {(each["from"], each["to"]): each for each in found.get("by_position", [])}
        for name, found in losses.items()
    }

    def cell(found: Results | None) -> str:
        return number(found["loss"], ".4f", found["loss_stderr"]) if found else NOTHING

    rows = [
        [f"{span[0]:,} to {span[1]:,}", *(cell(each.get(span)) for each in spans.values())]
        for span in sorted(set().union(*spans.values()))
    ]
    caption = "The loss goes on falling for as long as the model gains from more context."
    return Table("Loss by position", ["earlier tokens", *spans], rows, caption)


def _probes(losses: Results) -> Table:
    def row(name: str, found: Results) -> list[str]:
        probe = {key.removeprefix("probe/"): value for key, value in found.items()}
        swapped = [probe.get(key) for key in ("ntp_other_concepts", "ntp_no_concepts")]
        return [
            name,
            number(probe["codes_used"], ".0%"),
            *(number(probe[f"{kind}_error"], ".3g") for kind in ("forecast", "copy", "mean")),
            *(number(loss and probe["ntp"] and loss - probe["ntp"], "+.4f") for loss in swapped),
        ]

    rows = [row(name, each["probes"]) for name, each in losses.items() if "probe/ntp" in each["probes"]]
    header = ["data", "codes used", "forecast error", "copy error", "mean error", "other concepts", "no concepts"]
    caption = (
        "A useful forecast errs less than a copy of the current concept, and than the mean concept. The last two "
        "columns are the rise in loss when the decoder gets another text's concepts, or none."
    )
    return Table("Concept probes", header, rows, caption)


def _benchmarks(results: Results) -> Table:
    last_rows = {suite["tasks"][-1]: name for name, suite in results["suites"].items()}
    in_suites = {task for suite in results["suites"].values() for task in suite["tasks"]}
    rows, notes = [], []
    for name, task in results["tasks"].items():
        facts = [name, NOTHING if task["shots"] is None else str(task["shots"]), f"{task['examples']:,}"]
        for metric in [task["metric"]] if name in in_suites else task["metrics"]:
            found = task["metrics"][metric]
            rows.append([*facts, metric, number(found["score"], ".4f", found["stderr"])])
            facts = [""] * len(facts)
        if name in last_rows:
            suite = results["suites"][last_rows[name]]
            rows.append([last_rows[name], "", "", "average", number(suite["score"], ".4f", suite["stderr"])])
        if task["truncated"]:
            notes.append(f"{name} ({task['truncated']:,})")
    caption = f"Only the first {results['limit']:,} examples of each task were run. " if results["limit"] else ""
    if notes:
        caption += f"Prompts lost their start to fit {results['context']:,} tokens in: {', '.join(notes)}."
    return Table("Benchmarks", ["task", "shots", "examples", "metric", "score"], rows, caption)


def scores_by_step(scores: dict[int, dict[str, float]]) -> Table:
    keys = list(dict.fromkeys(key for row in scores.values() for key in row))
    rows = [[f"{step:,}", *(number(row.get(key), ".4f") for key in keys)] for step, row in scores.items()]
    header = ["step", *(key.removeprefix("eval/") for key in keys)]
    return Table(
        "Checkpoints",
        header,
        rows,
        "Those that the run's metrics.jsonl lacked are in it now, and `ncp report` draws them.",
    )


def evaluation_tables(results: Results) -> list[Table]:
    """A figure after ± is a standard error."""
    losses = results["losses"]
    tables = _losses(losses), _by_position(losses), _probes(losses), _benchmarks(results)
    return [table for table in tables if table.rows]
