"""What an adaptation run changed: held-out losses and benchmark scores, before and after."""

from dataclasses import asdict
from typing import Any

from ...model.storage.checkpoint import Checkpoint
from ..table import Table, number

FORMAT_VERSION = 1
#: The held-out sets by their names in the metrics, and in the report.
SETS = {"val": "target", "general": "general"}
Results = dict[str, Any]


def adaptation_report(
    stored: Checkpoint, rows: list[Results], before: Results | None = None, after: Results | None = None
) -> Results:
    """`rows` are the run's metrics, and the last two are results of `ncp eval`. A change is after minus before."""
    row = next((each for each in rows if each["step"] == stored.step), {})
    losses = {}
    for key, value in row.items():
        name, _, term = key.partition("/")
        if name in SETS and term.partition("/")[0] == "ntp":
            change = row.get(f"change/{key}")
            was = None if change is None else value - change
            losses[SETS[name] + term.removeprefix("ntp")] = {"before": was, "after": value, "change": change}
    benchmarks = {}
    for kind in ("suites", "tasks") if before and after else ():
        for name, now in (after or {})[kind].items():
            then = (before or {})[kind][name]
            benchmarks[name] = {
                "before": then["score"],
                "after": now["score"],
                "change": None if None in (then["score"], now["score"]) else now["score"] - then["score"],
                "stderr": now["stderr"],
                "metric": now.get("metric", "average"),
            }
    return {
        "version": FORMAT_VERSION,
        "method": stored.manifest.recipe["adapt"]["method"],
        "step": stored.step,
        "base": stored.manifest.base and asdict(stored.manifest.base),
        "losses": losses,
        "benchmarks": benchmarks,
    }


def adaptation_tables(report: Results) -> list[Table]:
    def cells(found: Results) -> list[str]:
        return [number(found["before"], ".4f"), number(found["after"], ".4f"), number(found["change"], "+.4f")]

    losses, title = report["losses"], f"Held-out loss, after {report['step']:,} steps of {report['method']}"
    rows = [[name, *cells(each)] for name, each in losses.items()]
    rows += [[name, "not measured", "", ""] for name in SETS.values() if name not in losses]
    caption = "In nats a token, so lower is better. A rise on general text is forgetting."
    tables = [Table(title, ["text", "before", "after", "change"], rows, caption)]
    if benchmarks := sorted(report["benchmarks"].items()):
        rows = [[name, each["metric"] or "", *cells(each), number(each["stderr"], ".4f")] for name, each in benchmarks]
        header = ["benchmark", "metric", "before", "after", "change", "standard error"]
        tables.append(Table("Benchmarks", header, rows, "The standard error is that of the score after."))
    return tables
