"""The report's plots. A plot is None when the runs recorded nothing for it."""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...extras import needed
from ..table import printable
from .compare import Result
from .local_paths import without_folders
from .metrics import is_plotted_loss
from .records import COSTS, LOSS, Group, Run, keys_of

Figure = Any
#: Marks the files written here, which alone may be written over.
SIGNATURE = "Written by ncp report"
WIDTH = 11
MOST_POINTS, MOST_PANELS = 300, 36
COLOURS = ("#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#8c8c8c", "#8c564b")
STYLE = {
    "text.parse_math": False,  # a $ in a name is a $
    "svg.fonttype": "none",
    "svg.hashsalt": SIGNATURE,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "legend.frameon": False,
    "lines.linewidth": 1.3,
}


@contextmanager
def drawing() -> Iterator[None]:
    with needed("matplotlib.style").context(STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        yield


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Creator": SIGNATURE, "Date": None})
    return text.getvalue()


def _panels(count: int, columns: int, height: float) -> tuple[Figure, list[Any]]:
    rows = -(-count // columns)
    figure = needed("matplotlib.figure").Figure((WIDTH, height * rows + 0.4), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _label(name: str) -> str:
    text = without_folders(printable(name))
    return text if len(text) <= 40 else f"{text[:18]}...{text[-19:]}"


def _look(index: int) -> dict[str, str]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": ("-", "--", ":", "-.")[index // len(COLOURS) % 4]}


def _legend(figure: Figure, lines: dict[str, Any]) -> None:
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(lines) // 4))
    figure.legend(list(lines.values()), [_label(name) for name in lines], loc="outside lower center", ncols=4)


def _curve(group: Group, key: str, cost: str = "token") -> tuple[np.ndarray, np.ndarray]:
    """The mean over the seeds that have come furthest, as costs and values."""
    runs: list[Run] = group.finished or group.runs
    longest = max((run.spent("token", key) for run in runs), key=lambda tokens: tokens[-1:].tolist())
    runs = [run for run in runs if np.array_equal(run.spent("token", key), longest)]
    costs, values = np.mean([(run.spent(cost, key), run.values(key)) for run in runs], 0)
    if len(costs) <= MOST_POINTS:
        return costs, values
    # Each stretch keeps its highest point, so that a spike shows. NaN counts as the highest.
    stretches = np.array_split(np.arange(len(costs) - 1), MOST_POINTS - 1)
    kept = [*(each[values[each].argmax()] for each in stretches), -1]
    return costs[kept], values[kept]


def loss(groups: Sequence[Group], target: float | None) -> Figure | None:
    """Above, whole runs; below, their second halves, where the differences are."""
    curves = {cost: [_curve(group, LOSS, cost) for group in groups] for cost in COSTS}
    late = np.concatenate([values[len(values) // 2 :] for _, values in curves["token"]])
    if not np.isfinite(late).any():
        return None
    has_detail = len(groups) > 1 and len(late) > len(groups)
    figure, axes = _panels(6 if has_detail else 3, 3, 2.9)
    lines = {}
    for place, (panel, cost) in enumerate(zip(axes, [*COSTS] * 2, strict=False)):
        for index, (group, (costs, values)) in enumerate(zip(groups, curves[cost], strict=True)):
            shown = slice(0 if place < 3 else len(values) // 2, None)
            marker = "o" if len(values[shown]) == 1 else None
            lines[group.name] = panel.plot(costs[shown], values[shown], marker=marker, **_look(index))[0]
        if target is not None:
            lines["the baseline's final loss"] = panel.axhline(target, color="#999999", linestyle=":", linewidth=1)
        panel.set(xlabel=COSTS[cost], ylabel="" if place % 3 else "held-out loss" + ", second half" * (place > 0))
    _legend(figure, lines)
    return figure


def _curves(groups: Sequence[Group], titles: dict[str, str], marker: str | None = None) -> Figure | None:
    """A panel for each of these keys that was logged, with a line for each group that has it."""
    curves = {key: [_curve(group, key) for group in groups] for key in titles}
    curves = {key: each for key, each in curves.items() if any(len(tokens) for tokens, _ in each)}
    if not curves:
        return None
    figure, axes = _panels(len(curves), 3, 2.1)
    lines = {}
    for panel, (key, of_groups) in zip(axes, curves.items(), strict=True):
        for index, (group, curve) in enumerate(zip(groups, of_groups, strict=True)):
            if len(curve[0]):
                lines[group.name] = panel.plot(*curve, marker=marker, **_look(index if len(groups) > 1 else 1))[0]
        panel.set(title=_label(titles[key]), xlabel="tokens")
    if len(groups) > 1:
        _legend(figure, lines)
    return figure


def training(groups: Sequence[Group]) -> Figure | None:
    terms = filter(is_plotted_loss, keys_of(groups, "loss/"))
    return _curves(groups, {key: key for key in (*terms, "grad_norm", "lr", "tokens_per_s")})


def by_key(groups: Sequence[Group], prefix: str) -> Figure | None:
    return _curves(groups, {key: key.removeprefix(prefix) for key in keys_of(groups, prefix)[:MOST_PANELS]}, ".")


def ladder(result: Result) -> Figure | None:
    groups = [group for group in result["groups"] if group["final_gap"] is not None]
    if len(groups) < 2:
        return None
    figure, (panel,) = _panels(1, 1, 0.28 * len(groups) + 0.5)
    panel.axvline(0, color="#999999", linewidth=1)
    for row, group in enumerate(groups):
        colour = _look(result["groups"].index(group))["color"]
        gaps = [run["final_gap"] for run in result["runs"] if run["group"] == group["name"]]
        panel.plot(np.array(gaps, dtype=float), [row] * len(gaps), "|", color=colour, markersize=9)
        panel.plot(group["final_gap_interval"] or [np.nan] * 2, [row, row], color=colour, linewidth=5, alpha=0.3)
        panel.plot(group["final_gap"], row, "o", color=colour)
    panel.set_yticks(range(len(groups)), [_label(group["name"]) for group in groups])
    panel.set(ylim=(len(groups) - 0.5, -0.5), xlabel=f"final loss minus that of {_label(result['baseline'])}")
    panel.grid(axis="x", color="#eeeeee")
    return figure


def isoflop(result: Result) -> Figure:
    figure, (sizes, frontier) = _panels(2, 2, 3.8)
    lines = {}
    for index, family in enumerate(result["isoflop"]):
        look, optima = _look(index), family["optima"]
        for each in optima:
            parameters, losses = np.array(each["runs"]).T
            sizes.plot(parameters, losses, ".", color=look["color"])
            if each["parabola"]:
                span = np.geomspace(parameters.min(), parameters.max(), 30)
                sizes.plot(span, np.polyval(each["parabola"], np.log(span)), **look)
            mark = {"color": look["color"], "markersize": 11, "fillstyle": "none" if each["edge"] else "full"}
            sizes.plot(each["parameters"], each["loss"], "*", **mark)
            frontier.plot(each["budget"], each["loss"], "*", **mark)
        budgets = [each["budget"] for each in optima]
        lines[family["name"]] = frontier.plot(budgets, [each["loss"] for each in optima], **look)[0]
    for panel, name in (sizes, "parameters"), (frontier, "FLOPs"):
        panel.set(xscale="log", xlabel=name, ylabel="held-out loss")
        ticker = needed("matplotlib.ticker")  # the default for log axes writes mathematical markup
        panel.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter="{x:.0e}")
        panel.xaxis.set_minor_formatter(ticker.NullFormatter())
    ticks = sorted({each["budget"] for family in result["isoflop"] for each in family["optima"]})
    frontier.set_xticks(ticks, [f"{budget:g}" for budget in ticks])
    _legend(figure, lines)
    return figure


def _ratio(first: str, second: str) -> Any:
    return lambda read: read(first) / read(second)


_SWAPPED = "probe/ntp_other_concepts"
_PROBES = {
    "code perplexity": lambda read: read("code_perplexity"),
    "forecast error / error of copying": _ratio("forecast_error", "copy_error"),
    "forecast error / error of the mean": _ratio("forecast_error", "mean_error"),
    "code accuracy": lambda read: read("code_accuracy"),
    "added loss with another sequence's concepts": lambda read: read("ntp_other_concepts") - read("ntp"),
    "added loss with no concepts": lambda read: read("ntp_no_concepts") - read("ntp"),
}


def probes(groups: Sequence[Group]) -> Figure | None:
    probed = {index: group for index, group in enumerate(groups) if len(_curve(group, _SWAPPED)[0]) > 1}
    if not probed:
        return None
    figure, axes = _panels(len(_PROBES), 3, 2.3)
    lines = {}
    for panel, (title, measure) in zip(axes, _PROBES.items(), strict=True):
        for index, group in probed.items():
            values = measure(lambda name, group=group: _curve(group, f"probe/{name}")[1])
            lines[group.name] = panel.plot(_curve(group, "probe/ntp")[0], values, marker=".", **_look(index))[0]
        if "/" in title:
            panel.axhline(1, color="#999999", linestyle=":", linewidth=1)
        panel.set(title=title, xlabel="tokens")
    _legend(figure, lines)
    return figure


def attention(groups: Sequence[Group]) -> Figure | None:
    prefix = "attention/max_logit/"
    layers = {
        index: keys for index, group in enumerate(groups) if (keys := (group.finished or group.runs)[0].keys(prefix))
    }
    if not layers:
        return None
    figure, (by_time, by_layer) = _panels(2, 2, 3.2)
    lines = {}
    for index, names in layers.items():
        curves = np.array([_curve(groups[index], name) for name in names])
        marker = "." if curves.shape[2] == 1 else None
        lines[groups[index].name] = by_time.plot(curves[0, 0], curves[:, 1].max(0), marker=marker, **_look(index))[0]
        by_layer.plot(np.arange(1, len(names) + 1), curves[:, 1, -1], marker="o", markersize=4, **_look(index))
    by_time.set(title="largest attention logit of any layer", xlabel="tokens", ylim=(0, None))
    by_layer.set(title="each layer's, at the end", xlabel="layer: encoder, concept stack, decoder", ylim=(0, None))
    by_layer.locator_params(axis="x", integer=True)
    _legend(figure, lines)
    return figure


_ROUTES = {
    "encoder": "within the encoder",
    "concepts": "within the concept stack",
    "concepts.encoder_reads": "concept stack reads encoder",
    "decoder": "within the decoder",
    "decoder.encoder_reads": "decoder reads encoder",
    "decoder.concept_reads": "decoder reads concept stack",
}


def routes(group: Group) -> Figure | None:
    """Of one seed: seeds may settle on different routes, whose mean no model has."""
    families: dict[str, dict[tuple[int, int], float]] = defaultdict(dict)
    for key, weight in (group.finished or group.runs)[0].latest("routes/").items():
        family, layer, source = key.split("/")
        families[family][int(layer), int(source)] = weight
    if not families:
        return None
    figure, axes = _panels(len(families), 3, max(1.7, min(0.22 * (max(map(max, families.values()))[0] + 1), 4)))
    for panel, (family, weights) in zip(axes, families.items(), strict=True):
        grid = np.full(np.max(list(weights), 0) + 1, np.nan)
        grid[tuple(np.transpose(list(weights)))] = list(weights.values())
        # Within a stack, source 0 is its input; across stacks, the sources are layers.
        columns = np.arange(grid.shape[1] + 1) + (0.5 if "reads" in family else -0.5)
        panel.pcolormesh(columns, np.arange(len(grid) + 1) + 0.5, grid, cmap="RdBu", vmin=-1.5, vmax=1.5)
        if grid.shape[1] <= 9:
            for (row, column), weight in weights.items():
                colour = "white" if abs(weight) > 0.9 else "black"
                panel.text(columns[column] + 0.5, row + 1, f"{weight:.2f}", ha="center", va="center", color=colour)
        panel.set(title=_ROUTES.get(family, _label(family)), xlabel="source", ylabel="layer")
        panel.invert_yaxis()
        panel.locator_params(integer=True, min_n_ticks=1)
    return figure
