"""One HTML file, with its plots inside it and no scripts, for a run or a comparison."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

from ...data.dataset import short_count
from ...errors import InputError
from ...files import write_whole
from ...settings import require
from ...train.dotted_keys import setting_text
from ..table import NOTHING, Table, number, printable
from . import figures
from .compare import change_notes, compare
from .local_paths import PathShortener
from .records import LOSS, Group, choose, comparable_sets, shown
from .tables import differences_table, probes_table, result_tables, rungs_table, scores_table
from .verdict import verdict

#: A comparison of more groups is clearer as a table.
MOST_IN_WORDS = 4
OTHER_HELD_OUT = (
    "Held-out losses compare only on the same held-out windows and tokenizer, which these do not share with the "
    "baseline. Each curve is measured on its own run's held-out set."
)
_HEAD = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="{figures.SIGNATURE}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem }}
h1, h2, p {{ overflow-wrap: anywhere }}
h2 {{ margin-top: 2.2rem; font-size: 1.2rem; border-bottom: 1px solid #ddd }}
img {{ width: 100% }}
p {{ color: #555 }}
p.verdict {{ color: #222; font-size: 1.1rem }}
p.note {{ color: #222; background: #fff6dd; padding: .4rem .7rem }}
div {{ overflow-x: auto }}
summary {{ cursor: pointer; margin-top: .8rem }}
table {{ border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }}
th, td {{ text-align: left; padding: .2rem .6rem; border-bottom: 1px solid #eee; vertical-align: bottom }}
td {{ white-space: pre }}
</style>
"""


class Page:
    def __init__(self, title: str, shorten: PathShortener) -> None:
        self._shorten = shorten
        self.parts = [_HEAD, self._tag("title", title), self._tag("h1", title)]
        #: SVG text by file name.
        self.plots: dict[str, str] = {}

    def _tag(self, name: str, text: str, attributes: str = "") -> str:
        """All text reaches the page through here."""
        return f"<{name}{attributes}>{escape(printable(self._shorten(text)))}</{name}>"

    def _table(self, table: Table) -> str:
        rows = [("th", table.header), *(("td", row) for row in table.rows)]
        body = "\n".join(f"<tr>{''.join(self._tag(tag, cell) for cell in row)}</tr>" for tag, row in rows)
        return f"<div><table>\n{body}\n</table></div>" + (self._tag("p", table.caption) if table.caption else "")

    def heading(self, title: str) -> None:
        self.parts.append(self._tag("h2", title))

    def paragraphs(self, texts: Sequence[str], style: str = "") -> None:
        self.parts += [self._tag("p", text, f' class="{style}"' if style else "") for text in texts]

    def table(self, table: Table) -> None:
        if table.rows:
            self.parts += [self._tag("h2", table.title), self._table(table)]

    def folded(self, title: str, content: str, is_open: bool = False) -> None:
        self.parts.append(f"<details{' open' * is_open}>{self._tag('summary', title)}{content}</details>")

    def folded_table(self, table: Table, is_open: bool = False) -> None:
        self.folded(table.title, self._table(table), is_open)

    def image(self, name: str, figure: figures.Figure) -> str:
        self.plots[f"{name}.svg"] = svg = figures.to_svg(figure)
        return f'<img alt="{name} plot" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'

    def plot(self, name: str, figure: figures.Figure | None, title: str = "", caption: str = "") -> None:
        if figure is not None:
            self.parts += [self._tag("h2", title) if title else "", self.image(name, figure)]
            self.parts.append(self._tag("p", caption) if caption else "")

    def write(self, path: Path, plots_folder: Path | None = None) -> None:
        files = {path: "\n".join(self.parts) + "\n</html>\n"}
        if plots_folder is not None:
            files |= {plots_folder / name: svg for name, svg in self.plots.items()}
        try:
            for file in files:
                _refuse_foreign(file)
            for file, text in files.items():
                file.parent.mkdir(parents=True, exist_ok=True)
                write_whole(file, text)
        except OSError as error:
            raise InputError(f"cannot write the report: {error}") from None


def _refuse_foreign(path: Path) -> None:
    if path.exists():
        require(path.is_file(), f"{path} is not a file; name the report's file, such as {path / 'report.html'}")
        with path.open("rb") as file:
            is_ours = figures.SIGNATURE.encode() in file.read(2048)
        require(is_ours, f"{path} is not from `ncp report`, and would be lost; choose another name")


def _runs_table(groups: Sequence[Group]) -> Table:
    rows = []
    for group in groups:
        for run in group.runs:
            last, losses = run.last_row, run.values(LOSS)
            steps = f"{last.get('step', 0):,} of {run.recipe['train.steps']:,}"
            sizes = short_count(run.about["parameters"]), short_count(last.get("tokens", 0))
            loss = (number(losses[-1], ".4f"), f"step {run.steps(LOSS)[-1]:,}") if len(losses) else (NOTHING, NOTHING)
            rows.append(
                [group.name, str(run.seed), run.state, steps, *sizes, number(last.get("seconds"), ",.0f"), *loss]
            )
    header = ["run", "seed", "state", "steps", "parameters", "tokens", "seconds", "held-out loss", "measured at"]
    return Table("Runs", header, rows)


def _add_comparison(page: Page, groups: Sequence[Group], result: dict[str, Any]) -> None:
    page.paragraphs(result["notes"], "note")
    for table in result_tables(result):
        page.table(table)
    if "isoflop" in result:
        page.plot("isoflop", figures.isoflop(result), caption="Stars are optima; hollow ones lie at the grid's edge.")
    else:
        caption = "Dots are means, ticks are single seeds, and bars are 95% intervals."
        page.plot("ladder", figures.ladder(result), caption=caption)
    if (rungs := rungs_table(groups)).rows:
        page.folded_table(rungs, is_open=True)


def _add_routes(page: Page, groups: Sequence[Group]) -> None:
    drawn = [(group, figure) for group in groups if (figure := figures.routes(group)) is not None]
    if drawn:
        caption = (
            "The mean weight that each layer gives each source, in the first seed: blue above 0 and red below. "
            "Within a stack, source 0 is its input and source n is the output of layer n."
        )
        page.heading("Route weights")
        page.paragraphs([caption])
    for index, (group, figure) in enumerate(drawn, 1):
        page.folded(group.name, page.image(f"routes-{index}", figure), len(drawn) <= 2 or group.name == "ncp")


def _path_shortener(groups: Sequence[Group]) -> PathShortener:
    runs = [run for group in groups for run in group.runs]
    settings = [value for run in runs for value in (*run.recipe.values(), run.history.inherited.since)]
    values = (each for value in settings for each in (value if isinstance(value, list) else [value]))
    return PathShortener(value for value in values if isinstance(value, str))


def _compared_groups(groups: Sequence[Group], baseline: str | None) -> Sequence[Group]:
    """Return the groups that share a held-out set with the baseline, or else the first groups that share one."""
    sets = [each for each in comparable_sets(groups) if len(each) > 1]
    if sets and len(sets[0]) == len(groups):
        return groups
    if baseline is not None and len(groups) > 1:
        choose([name for group in groups for name in (group.name, group.entry.family) if name], baseline)
        sets = [each for each in sets if any(baseline in (group.name, group.entry.family) for group in each)]
    return sets[0] if sets else []


def build_report(
    groups: Sequence[Group],
    baseline: str | None = None,
    spans: Table | None = None,
    scope: Sequence[str] = (),
    more: Sequence[Table] = (),
) -> Page:
    """`scope` follows the verdict, and `more` comes before the recipes."""
    shorten = _path_shortener(groups)
    groups, baseline = [replace(group, name=shorten(group.name)) for group in groups], baseline and shorten(baseline)
    compared = _compared_groups(groups, baseline)
    others = [group for group in groups if group not in compared]
    result = compare(compared, baseline) if compared else {}
    names = ", ".join(group.name for group in others)
    page = Page(f"Comparison with {result['baseline']}" if result else names, shorten)
    target = next((each["final_loss"] for each in result.get("groups", []) if each["name"] == result["baseline"]), None)
    if paragraphs := verdict(compared, result) if len(compared) <= MOST_IN_WORDS else []:
        page.heading("Verdict")
        page.paragraphs(paragraphs, "verdict")
    page.paragraphs(scope)
    with figures.drawing():
        if result:
            _add_comparison(page, compared, result)
        if others and len(groups) > 1:
            page.paragraphs([f"There is no gap or verdict for {names}. {OTHER_HELD_OUT}"], "note")
        if others:
            page.paragraphs(change_notes([run for group in others for run in group.runs]), "note")
            page.table(_runs_table(groups))
        page.plot("loss", figures.loss(groups, target), "Held-out loss", "Each line is the mean over a run's seeds.")
        page.plot("sources", figures.by_key(groups, f"{LOSS}/"), "Held-out loss by source")
        page.table(scores_table(groups))
        page.plot("benchmarks", figures.by_key(groups, "eval/"))
        page.plot("training", figures.training(groups), "Training")
        page.table(probes_table(groups))
        page.plot("probes", figures.probes(groups))
        if spans is not None:
            page.table(spans)
        page.plot("attention", figures.attention(groups), "Attention logits")
        _add_routes(page, groups)

    for table in more:
        page.table(table)
    page.heading("Recipes")
    if result:
        for table in [differences_table(result)] + ([] if others else [_runs_table(groups)]):
            page.folded_table(table, is_open=len(table.rows) <= 20)
    first = [group for group in compared if group.name == result["baseline"]] or compared[:1]
    for group in *first, *others:
        rows = [[key, setting_text(shown(key, value))] for key, value in group.runs[0].recipe.items()]
        page.folded_table(Table(f"The recipe of {group.name}", ["key", "value"], rows))
    return page
