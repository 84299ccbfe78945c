"""`ncp train` and `ncp fetch` on adaptation recipes."""

import json

import pyarrow.parquet
import pytest
from data_hub import NAME, handler_for
from data_server import FaultyServer
from local_tasks import write_task
from model_hub import start_hub
from runs import ncp, on_ranks, write_shards
from stored_models import TEXT, command, text_model

from ncp.analysis.benchmarks import run_benchmarks
from ncp.data.pairs.template import Template
from ncp.errors import InputError
from ncp.launch import endings
from ncp.launch.recipe import load_recipe
from ncp.model import TextModel


@pytest.fixture
def arguments(tmp_path):
    rows = [{"prompt": f"{n} {TEXT[:9]}", "response": TEXT[9:25]} for n in range(40)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [
        "adapt-small",
        f"train.init_from={text_model(tmp_path / 'base', context=40)}",
        f"data.pairs.own.paths={tmp_path / 'pairs.jsonl'}",
        f"adapt.tasks={write_task(tmp_path / 'tasks', 'whole', examples=3)}",
        f"run.dir={tmp_path / 'run'}",
        "data.seq_len=32",
        "train.steps=4",
    ]


def test_a_finished_run_reports_what_changed_and_keeps_its_benchmarks(arguments, tmp_path, monkeypatch):
    assert "Benchmarks" not in command("train", *arguments, "train.stop_at=2")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(endings, "evaluate", lambda *_: 1 / 0)
        command("train", *arguments)
    assert "1 paused" in command("status", tmp_path / "run")
    said = command("train", *arguments)
    assert "1 finished" in command("status", tmp_path / "run")
    report = json.loads((tmp_path / "run" / "adaptation.json").read_text())
    task = str(tmp_path / "tasks" / "whole.yaml")
    before, after = (run_benchmarks(tmp_path / name, tasks=[task])["tasks"]["whole"] for name in ("base", "run"))
    assert report["benchmarks"]["whole"]["change"] == pytest.approx(after["score"] - before["score"]) != 0
    assert report["losses"]["target"]["change"] < 0
    assert f"{report['losses']['target']['change']:+.4f}" in said and "general  not measured" in said

    monkeypatch.setattr(endings, "evaluate", None)
    assert command("train", *arguments).endswith(said[said.index("Held-out loss, after") :])
    assert TextModel.load(tmp_path / "run").generate(["The"], 5)[0] in command(
        "generate", tmp_path / "run", "--prompt", "The", "--max-tokens", 5, "--temperature", 0
    )


@pytest.mark.cluster
def test_ranks_share_the_benchmarks(arguments, tmp_path):
    on_ranks(2, command, "train", *arguments)
    report = json.loads((tmp_path / "run" / "adaptation.json").read_text())
    alone = run_benchmarks(tmp_path / "run", tasks=[str(tmp_path / "tasks" / "whole.yaml")])
    assert report["benchmarks"]["whole"]["after"] == pytest.approx(alone["tasks"]["whole"]["score"])


def test_a_benchmark_that_cannot_run_is_refused_before_training(arguments, tmp_path):
    risky = write_task(tmp_path / "tasks", "risky", "write", unsafe_code=True)
    with pytest.raises(InputError, match=r"set adapt\.run_code=true"):
        command("train", *arguments, f"adapt.tasks={risky}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "row", "text"),
    [
        ("maths", {"question": "1+1?", "answer": "2"}, "Question: 1+1?\nAnswer: 2"),
        ("code", {"problem": "Add.", "solution": "a + b"}, "Add.\n\na + b"),
        ("knowledge", {"question": "Who", "answer": {"value": "Me"}}, "Question: Who?\nAnswer: Me"),
    ],
)
def test_the_papers_recipes_read_their_data_sets_fields_and_run_no_generated_code(name, row, text):
    recipe = load_recipe(f"adapt-8.9b-{name}")
    assert recipe.data.pairs and not recipe.adapt.run_code
    for source in recipe.data.pairs.values():
        templates = Template(source.prompt, ""), Template(source.response, "")
        assert "".join(each.fill(each.values(row, "", lambda value, _: value)) for each in templates) == text


@pytest.mark.cluster  # two new processes import the libraries
def test_a_fetched_data_set_and_general_text_train_without_their_servers(tmp_path):
    commit = "a" * 40
    (tmp_path / "hub" / commit).mkdir(parents=True)
    table = pyarrow.table({"prompt": [str(n) for n in range(30)], "response": [TEXT[:20]] * 30})
    pyarrow.parquet.write_table(table, tmp_path / "hub" / commit / "train.parquet")
    hub, environment = start_hub(tmp_path / "hub", tmp_path / "home")
    hub.RequestHandlerClass = handler_for({"main": commit})
    web = FaultyServer(write_shards(tmp_path / "web"))
    given = [f"train.init_from={text_model(tmp_path / 'base')}", f"data.pairs.own.paths=hf:{NAME}", "train.steps=1"]
    given += [f"adapt.general.paths={web.url}/part-0.npy", "adapt.general.windows=2", "data.seq_len=24"]
    try:
        ncp("fetch", "adapt-small", *given, "--data", "copy", env=environment, cwd=tmp_path)
    finally:
        hub.stop(), web.stop()
    said = ncp("train", "copy/adapt-small.yaml", env=environment | {"HF_HUB_OFFLINE": "1"}, cwd=tmp_path).stdout
    assert "own: 29 pairs" in said and "not measured" not in said


def test_pairs_can_be_looked_at_and_swept(arguments, tmp_path):
    said = command("data", *arguments, "--step", 1, "--row", 0)
    assert f"response: {TEXT[9:25] + '<|endoftext|>'!r}" in said
    (tmp_path / "sweep.yaml").write_text("recipes: adapt-small\ngrid: {adapt.method: [vq, full]}\n")
    assert "2 runs" in command("sweep", tmp_path / "sweep.yaml", *arguments[1:], "--dry-run")


def test_the_files_of_the_adapt_section_are_found_from_any_folder(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = ["adapt.general.paths=shards", "adapt.tasks=[tasks/whole.yaml,piqa]"]
    adapt = load_recipe(arguments[0], [*arguments[1:], *changes]).adapt
    assert adapt.general.paths == [str(tmp_path / "shards")]
    assert adapt.tasks == [str(tmp_path / "tasks" / "whole.yaml"), "piqa"]
