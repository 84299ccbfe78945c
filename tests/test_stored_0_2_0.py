"""What release 0.2.0 stored opens and resumes, with the data order and the encoding that it began with.

Never make these files again. That release wrote tests/stored/0.2.0 in another place, with shards in two parts, a
tokenizer that adds a BOS, and most runs paused. expected.json has what it computed, and the rows of the resumed runs.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from runs import rows
from stored_models import command

from ncp.launch.speedrun.speedrun import speedrun
from ncp.launch.speedrun.stages import Stopped
from ncp.launch.sweep import execution
from ncp.model import TextModel, load_model
from ncp.train.loop import train

STORED = Path(__file__).parent / "stored/0.2.0"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))


def assert_rows(run, expected):
    for ours, theirs in zip(rows(run), expected, strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("model", EXPECTED["logits"])
def test_models_give_their_logits_and_prompts_and_export_again(model):
    command("export", model, "--out", "again")
    for each in model, "again":
        logits = load_model(each)(torch.tensor([EXPECTED["tokens"]])).logits[0, -1, :8]
        assert logits.tolist() == pytest.approx(EXPECTED["logits"][model], abs=1e-5)
        assert TextModel.load(each).encode("the lid") == EXPECTED["prompts"][model]


@pytest.mark.parametrize("run", EXPECTED["commands"])
def test_runs_resume_from_their_folders(run):
    command("train", run)
    assert_rows(run, EXPECTED["rows"][run])


@pytest.mark.parametrize("run", EXPECTED["commands"])
def test_runs_resume_by_their_old_commands_without_their_parent_run(run):
    shutil.rmtree("runs/base")
    command("train", *EXPECTED["commands"][run].split(), f"run.dir={run}")
    assert_rows(run, EXPECTED["rows"][run])


@pytest.mark.parametrize("run", EXPECTED["held_out"])
def test_held_out_sets_are_found_again(run):
    loss = json.loads(command("eval", run, "--json"))["losses"]["held out"]["loss"]
    assert loss == pytest.approx(EXPECTED["held_out"][run], rel=1e-5)


def test_the_sweep_is_finished_and_compares():
    command("sweep", "grid.yaml")
    gap = json.loads(command("compare", "runs/grid", "--json"))["groups"][1]["final_gap"]
    assert gap == pytest.approx(EXPECTED["final_gap"], abs=1e-6)


def test_the_speedrun_goes_on_uncompiled_with_its_paused_run(monkeypatch):
    def train_the_first(runs, *_):
        assert runs[0].recipe.train.compile is False
        train(runs[0].recipe)
        raise Stopped

    monkeypatch.setattr(execution, "run_on", train_the_first)
    plan = json.loads(Path("runs/speedrun/speedrun.json").read_text())
    assert not speedrun(plan["hours"], plan["data"], [], Path("runs/speedrun"), None, False)
    assert_rows(EXPECTED["speedrun"]["run"], EXPECTED["speedrun"]["rows"])
