from pathlib import Path
from typing import Annotated

import typer

from ...redaction import safe_print
from ...settings import require
from .compare import Baseline, Runs
from .model_arguments import TrustCode


def report(
    runs: Runs,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write; report.html in the last folder if unset.")
    ] = None,
    baseline: Baseline = None,
    spans: Annotated[
        bool, typer.Option("--spans", help="Add `ncp concepts` for an NCP run. It quotes held-out text.")
    ] = False,
    plots: Annotated[Path | None, typer.Option(metavar="DIR", help="Also save each plot there, as SVG.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Write one self-contained HTML file about a run, or about a comparison of runs.

    Example: ncp report runs/plain runs/ncp --out report.html
    """
    from ...analysis.experiments.records import load_groups
    from ...analysis.experiments.report import build_report
    from ...analysis.table import Table
    from ..speedrun.stored import PLAN

    groups, table = load_groups(runs), None
    if spans:  # Only this and a speedrun import PyTorch, which takes more memory than all the rest.
        from ...analysis.eval.concept_spans import Query, shared_codes, spans_table

        with_concepts = [group for group in groups if group.runs[0].recipe["model.concept_layers"]]
        require(with_concepts, "--spans needs a run with concepts")
        group = next((each for each in with_concepts if each.entry.rung == "ncp"), with_concepts[-1])
        table = spans_table(shared_codes((group.finished or group.runs)[0].path, Query(), trust_code=trust_code))
        table = table._replace(title=f"{table.title}, in {group.name}")
    path = (out or Path(runs[-1], "report.html")).expanduser()
    folder = Path(runs[0]).expanduser()
    notes: list[str] = []
    tables: list[Table] = []
    if len(runs) == 1 and (folder / PLAN).exists():
        from ..speedrun.plan import Plan
        from ..speedrun.report import additions

        if (plan := Plan.read(folder)) and plan.ended_at_hours:
            notes, tables = additions(plan, folder, groups)
    build_report(groups, baseline, table, notes, tables).write(path, plots and plots.expanduser())
    safe_print(f"Wrote {path}")
