import base64
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from recorded_runs import record, record_grid
from runs import rows, run

from ncp.analysis.experiments import figures
from ncp.analysis.experiments.records import load_groups
from ncp.errors import InputError
from ncp.launch.commands.report import report

PLAIN = {"model.encoder_layers": 0, "model.concept_layers": 0, "model.routes": "none"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts, self.plots = set(), [], [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        self.links += [attributes[key] for key in ("src", "href") if key in attributes]
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(attributes["src"].partition(",")[2]))
            self.plots[attributes["alt"].removesuffix(" plot")] = [text.strip() for text in svg.itertext()]

    def handle_data(self, data):
        self.texts.append(data)


def page_of(*runs, **options):
    report(list(map(str, runs)), **options)
    return Page(options.get("out") or runs[-1] / "report.html")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, shards):
    folder, logs = tmp_path_factory.mktemp("runs"), {"log.attention_every": 3, "log.probe_every": 3}
    plain = run(shards, folder / "plain", logs | PLAIN | {"run.name": "plain"})
    return plain, run(shards, folder / "ncp", logs | {"run.name": "ncp"})


def test_a_comparison_has_every_part_and_needs_nothing_outside_it(trained, tmp_path):
    page = page_of(*trained, out=tmp_path / "new/page.html", plots=tmp_path / "plots")
    assert page.plots.keys() == {"ladder", "loss", "probes", "attention", "training", "routes-1"}
    assert {path.stem for path in (tmp_path / "plots").iterdir()} == page.plots.keys()
    assert {"tokens", "FLOPs", "training seconds", "plain", "ncp"} <= set(page.plots["loss"])
    assert "script" not in page.tags and all(link.startswith("data:") for link in page.links)

    plain, ncp = (rows(each)[-1] for each in trained)
    assert f"{ncp['val/ntp'] - plain['val/ntp']:+.4f}" in page.texts
    assert f"{ncp['probe/ntp_other_concepts'] - ncp['probe/ntp']:+.4f}" in page.texts
    assert {f"{value:.2f}" for key, value in ncp.items() if key.startswith("routes/")} <= set(page.plots["routes-1"])


def test_a_plain_run_alone_has_only_what_it_recorded(trained):
    assert page_of(trained[0]).plots.keys() == {"loss", "training", "attention"}


def test_the_loss_plot_shows_each_cost_and_the_mean_of_the_seeds(tmp_path):
    paths = [record(tmp_path / str(seed), [4 + seed, 3 + seed], seed=seed, seconds_a_step=3) for seed in (0, 1)]
    drawn = [panel.lines[0].get_xydata().tolist() for panel in figures.loss(load_groups(paths), None).axes]
    assert drawn == [[[first, 4.5], [2 * first, 3.5]] for first in (1000, 6e6, 30)]


def test_a_long_curve_is_thinned_but_keeps_its_spike_and_its_end(tmp_path):
    losses = np.linspace(4, 3, 5000)
    losses[1234] = 9
    drawn = figures.training(load_groups([record(tmp_path / "a", losses.tolist())])).axes[0].lines[0].get_ydata()
    assert len(drawn) <= figures.MOST_POINTS and (drawn.max(), drawn[-1]) == (9, 3)


def test_names_and_values_stay_text(tmp_path):
    names = ["_<script>alert(1)</script>", '"><b>$\\frac{$ &amp; 名\x1b']
    paths = [
        record(tmp_path / str(index), [4, 3 - index], {"run.name": name, "data.paths": [f"<i>{index}"]})
        for index, name in enumerate(names)
    ]
    page, shown = page_of(*paths), {names[0], names[1].replace("\x1b", r"\x1b")}
    assert not page.tags & {"script", "b", "i"} and "['<i>1']" in page.texts
    assert shown <= set(page.texts) and shown <= set(page.plots["loss"]) and shown <= set(page.plots["ladder"])


def test_an_isoflop_sweep_is_drawn_with_its_warning(tmp_path):
    page = page_of(record_grid(tmp_path, lambda _, budget, size: 9 - np.log10(budget * size), [1e3, 1e4], [1, 2, 4]))
    assert {"1000", "10000"} <= set(page.plots["isoflop"]) and "Compute multiplier" in page.texts
    assert any("lies at the grid's edge" in text for text in page.texts)


@pytest.mark.parametrize(("losses", "state"), [([], "unfinished"), ([None, None], "diverged")])
def test_runs_without_a_loss_still_get_a_page(tmp_path, losses, state):
    odd = record(tmp_path / "odd", losses, {"optim.lr": 1.0}, validations=2)
    assert state in page_of(odd).texts
    assert state in page_of(record(tmp_path / "base", [4, 3]), odd).texts


def test_only_a_report_is_written_over(tmp_path):
    folder = record(tmp_path / "a", [], validations=1)
    assert page_of(folder).texts == page_of(folder).texts
    before = (folder / "recipe.yaml").read_bytes()
    for out, message in (folder / "recipe.yaml", "would be lost"), (folder, "is not a file"):
        with pytest.raises(InputError, match=message):
            page_of(folder, out=out)
    assert (folder / "recipe.yaml").read_bytes() == before


def test_a_missing_plotting_library_is_named_with_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    with pytest.raises(InputError, match=r"matplotlib.*ncp-pretrain\[report\]"):
        page_of(record(tmp_path / "a", [4, 3]))


def test_a_comparison_shows_training_and_each_source(tmp_path):
    extra = {"grad_norm": 0.5, "val/ntp/code": 2.0, "val/ntp/web": 3.0}
    runs = [record(tmp_path / name, [4, 3], {"optim.lr": lr}, extra=extra) for name, lr in (("one", 1), ("two", 2))]
    plots = page_of(*runs).plots
    assert {"loss/ntp", "grad_norm", "one", "two"} <= set(plots["training"])
    assert {"code", "web", "one", "two"} <= set(plots["sources"])
