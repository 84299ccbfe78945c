import json
from typing import Annotated

import typer

from ...settings import require

Runs = Annotated[
    list[str],
    typer.Argument(metavar="RUN...", help="Run folders or sweep folders. The first run is the baseline."),
]
Baseline = Annotated[
    str | None, typer.Option(metavar="NAME", help="Another baseline, as the table names it: a rung, for example.")
]


def compare(
    runs: Runs,
    baseline: Baseline = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each run's own figures too.")] = False,
) -> None:
    """Say how much sooner, and how much lower, runs reach a baseline's held-out loss.

    Runs that differ in their seed alone count as one. An IsoFLOP sweep gets its optima and a compute multiplier.

    Example: ncp compare runs/plain runs/ncp
    """
    from ...analysis.experiments import compare as comparison
    from ...analysis.experiments.records import load_groups
    from ...analysis.experiments.tables import differences_table, result_tables
    from ...analysis.table import printable

    groups = load_groups(runs, split_lone=True)
    require(len(runs) > 1 or len(groups) > 1, "name a baseline and at least one more run")
    result = comparison.compare(groups, baseline)
    if as_json:
        print(json.dumps(result, indent=1))
        return
    tables = [table.text() for table in (differences_table(result), *result_tables(result))]
    print(*tables, *(f"Note: {printable(note)}" for note in result["notes"]), sep="\n\n")
