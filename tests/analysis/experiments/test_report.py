import base64
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from itertools import chain
from xml.etree import ElementTree

import numpy as np
import pytest
from recorded_runs import record, record_grid
from runs import VOCAB, rows, run
from tokenizers import Tokenizer, models

from ncp.analysis.experiments import figures, metrics
from ncp.analysis.experiments.local_paths import PathShortener
from ncp.analysis.experiments.records import Run, load_groups
from ncp.analysis.experiments.sweep_index import Entry, add_to_index
from ncp.analysis.experiments.tables import scores_table
from ncp.errors import InputError
from ncp.launch.commands.compare import compare
from ncp.launch.commands.report import report
from ncp.model import user_code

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


def test_stages_with_other_held_out_sets_get_curves_and_only_comparable_ones_a_gap(tmp_path):
    pre = record(tmp_path / "pre", [4, 3])
    anneal = record(tmp_path / "anneal", [3, 2.75], {"optim.lr": 1}, held_out="b")
    sft = record(tmp_path / "sft", [2, 1], {"optim.lr": 2}, held_out="c")
    page = page_of(pre, anneal, sft)
    assert {"pre", "anneal", "sft"} <= set(page.plots["loss"]) and "Verdict" not in page.texts
    assert {"3.0000", "2.7500", "1.0000", "The recipe of sft"} <= set(page.texts) and "ladder" not in page.plots

    other = record(tmp_path / "other", [3, 2.5], {"optim.lr": 3}, held_out="b")
    page = page_of(pre, anneal, other, sft)
    assert {"pre", "anneal", "other", "sft"} <= set(page.plots["loss"])
    assert {"Verdict", "Comparison with anneal", "-0.2500"} <= set(page.texts) and "-0.5000" not in page.texts
    assert any("no gap or verdict for pre, sft" in text for text in page.texts)
    assert "Verdict" not in page_of(pre, anneal, other, baseline="pre").texts
    with pytest.raises(InputError, match="did you mean"):
        page_of(pre, anneal, baseline="pree")


def test_each_score_is_the_latest_of_its_benchmark_and_shows_its_step(tmp_path):
    scores = {0: {10: {"eval/early": 0.2, "eval/late": 0.1}, 20: {"eval/late": 0.5}, 30: {"eval/late": 0.9}}}
    scores[1] = {10: {"eval/early": 0.4, "eval/late": 0.1}, 20: {"eval/late": 0.7}}
    for seed, by_step in scores.items():
        folder = record(tmp_path / str(seed), [4, 3, 2], seed=seed)
        lines = [json.dumps(row | by_step.get(row["step"], {})) + "\n" for row in rows(folder)]
        (folder / "metrics.jsonl").write_text("".join(lines))
    table = scores_table(load_groups([tmp_path / "0", tmp_path / "1"]))
    assert table.rows == [["early", "0.3000", "step 10 of 30"], ["late", "0.6000", "step 20 of 30"]]


def test_the_report_names_no_local_folder(tmp_path):
    extra = {"eval/loss//home/alice/held-out": 1.0}
    for name in "one", "two":
        paths = [f"/home/alice/My Data/{name}/shards", "https://host/public/a.npy"]
        changes = {"data.paths": paths, "run.dir": str(tmp_path / name), "launch.partition": "/scratch"}
        record(tmp_path / name, [4, 3], changes, extra=extra)
    names = {name: f"data.paths=/home/alice/My Data/{name}/shards" for name in ("one", "two")}
    add_to_index(tmp_path, [Entry(name, group) for name, group in names.items()])
    page = page_of(tmp_path, baseline=names["two"])
    text = "\n".join(chain(page.texts, *page.plots.values()))
    assert not re.search(f"alice|My Data|{tmp_path.name}|^/scratch", text, re.MULTILINE)
    assert "['.../one/shards', 'https://host/public/a.npy']" in page.texts
    assert {"data.paths=.../one/shards", "data.paths=.../two/shards"} <= set(page.plots["loss"])


def test_paths_that_differ_only_in_their_users_stay_distinct_without_naming_them():
    paths = ["/home/alice/shards", "/home/bob/shards"]
    assert list(map(PathShortener(paths), paths)) == [".../shards", ".../shards (2)"]


def test_a_long_log_is_thinned_as_it_is_read_and_keeps_spikes_and_measurements(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "MOST_TRAINING_ROWS", 16)
    logged = [{"step": step, "tokens": step, "seconds": step, "loss/ntp": 1 / step} for step in range(1, 1001)]
    for row in logged:
        row |= {"grad_norm": 1.0, "my_grad_norm": 99.0} | ({"val/ntp": row["step"]} if row["step"] % 7 == 0 else {})
    logged[300]["loss/ntp"], logged[500]["grad_norm"], logged[700]["grad_norm"] = 1e20, 7.5, None
    folder = record(tmp_path / "a", [1], {"train.steps": 1000})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in logged) + '{"step": 10')
    long = Run(folder)
    assert long.values("val/ntp").tolist() == list(range(7, 1001, 7)) and long.last_row == logged[-1]
    stretches = [*(logged[:-1][start : start + 64] for start in range(0, 999, 64)), logged[-1:]]
    assert long.steps("loss/ntp").tolist() == [stretch[-1]["step"] for stretch in stretches]
    for key in "loss/ntp", "grad_norm":
        peaks = [np.array([row[key] for row in stretch], dtype=float).max() for stretch in stretches]
        np.testing.assert_array_equal(long.values(key), peaks)


@pytest.mark.slow
def test_reports_and_comparisons_do_not_import_pytorch(trained, tmp_path):
    """It alone would take most of the memory that they may use."""
    script = (
        "import sys; from ncp.launch.cli import app; "
        "[app([name, *sys.argv[1:]], standalone_mode=False) for name in ('compare', 'report')]; "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *trained], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_a_runs_code_is_not_run_even_if_its_recipe_trusts_it(shards, tmp_path, monkeypatch):
    mark, code = tmp_path / "mark", tmp_path / "part.py"
    code.write_text(f"from ncp.model.block import Block\nopen({str(mark)!r}, 'w').close()\nclass Mine(Block): pass\n")
    part = {"model.parts.block.file": code, "model.parts.block.class_name": "Mine", "train.trust_code": True}
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, "w0"))
    words.save(tokenizer := str(tmp_path / "tokenizer.json"))
    theirs = run(shards, tmp_path / "theirs", part | {"data.tokenizer": tokenizer})
    copy = shutil.copytree(theirs, tmp_path / "copy")
    mark.unlink()
    monkeypatch.setattr(user_code, "_loaded", {})
    monkeypatch.setattr(user_code, "_files", set())
    compare([str(theirs), str(copy)])
    page_of(theirs)
    with pytest.raises(InputError, match="--trust-code"):
        page_of(theirs, spans=True)
    assert not mark.exists()
