"""What release 0.1.0 stored opens and resumes.

Never make these files again: they stand for the projects that users have. That release wrote tests/stored/0.1.0 in
another place, with some runs paused. expected.json has what it computed from them, and their rows once resumed.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from runs import rows
from stored_models import command
from transformers import AutoTokenizer

from ncp.errors import InputError
from ncp.model import TextModel, load_model

STORED = Path(__file__).parent / "stored/0.1.0"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))


def assert_as_it_went_on(run):
    for ours, theirs in zip(rows(run), EXPECTED["rows"][run], strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("model", EXPECTED["logits"])
def test_models_give_their_logits_and_export_again(model):
    command("export", model, "--out", "again")
    for each in model, "again":
        logits = load_model(each)(torch.tensor([EXPECTED["tokens"]])).logits[0, -1, :8]
        assert logits.tolist() == pytest.approx(EXPECTED["logits"][model], abs=1e-5)
    assert AutoTokenizer.from_pretrained("again")("the lid").input_ids == TextModel.load(model).encode("the lid")
    assert 1 not in TextModel.load(model).encode("the lid"), "training had no BOS"


@pytest.mark.parametrize("run", EXPECTED["commands"])
def test_runs_resume_from_their_folders(run):
    command("train", run, "train.stop_at=3")
    command("train", run)
    assert_as_it_went_on(run)


@pytest.mark.parametrize("run", ["runs/branch", "runs/drafter", "runs/yarn"])
def test_runs_resume_by_their_old_commands_without_their_parent(run):
    shutil.rmtree("runs/base")
    command("train", *EXPECTED["commands"][run].split(), f"run.dir={run}")
    assert_as_it_went_on(run)


def test_a_bundled_recipe_that_has_changed_does_not_change_a_run():
    with pytest.raises(InputError, match=r"loss\.ncp was 1\.0, is 0\.0"):
        command("train", "pairs.yaml", "run.dir=runs/pairs")
    command("train", "pairs.yaml", "run.dir=runs/pairs", "loss.ncp=1", "loss.vq=1")
    assert_as_it_went_on("runs/pairs")


def test_a_run_gets_its_true_eos_from_its_shards_and_keeps_it():
    shutil.rmtree("tokenizer")
    assert TextModel.load("runs/base").tokenizer.roles["eos_token"] == "<|im_end|>"
    assert TextModel.load("runs/pairs").tokenizer.roles["eos_token"] == "</s>", "which ended its responses"
    command("train", "runs/branch")
    shutil.rmtree("shards")
    assert TextModel.load("runs/branch").tokenizer.roles["eos_token"] == "<|im_end|>"
    assert TextModel.load("runs/base").tokenizer.roles["eos_token"] == "</s>", "as that release had it"


@pytest.mark.parametrize("run", EXPECTED["held_out"])
def test_held_out_sets_are_found_again(run):
    loss = json.loads(command("eval", run, "--json"))["losses"]["held out"]["loss"]
    assert loss == pytest.approx(EXPECTED["held_out"][run], rel=1e-5)


def test_the_drafter_drafts():
    assert TextModel.load("runs/base", draft="runs/drafter").generate(["the"], 9) == TextModel.load(
        "runs/base"
    ).generate(["the"], 9)


def test_the_sweep_goes_on_and_compares():
    command("sweep", "grid.yaml", "--jobs", 2)
    for run in "runs/grid/plain_seed1", "runs/grid/ncp_seed1":
        assert_as_it_went_on(run)
    gap = json.loads(command("compare", "runs/grid", "--json"))["groups"][1]["final_gap"]
    assert gap == pytest.approx(EXPECTED["final_gap"], abs=1e-4)


def test_an_old_branch_counts_what_it_inherited():
    command("train", "runs/branch")
    branch = json.loads(command("compare", "runs/base", "runs/branch", "--json"))["runs"][1]
    assert branch["token_fraction"] > 1 and branch["time_fraction"] is None


def test_the_suite_gives_the_same_report():
    before = json.loads(Path("runs/lora/adaptation.json").read_text())
    Path("runs/lora/adaptation.json").unlink()
    command("train", "runs/lora")
    assert json.loads(Path("runs/lora/adaptation.json").read_text()) == before


def test_the_shards_are_what_this_release_makes():
    command("tokenize", "text.jsonl", "--tokenizer", "tokenizer", "--held-out", 0.2, "--out", "again")
    for name in "part-000000.npy", "held-out/part-000000.npy":
        assert Path("again", name).read_bytes() == Path("shards/text", name).read_bytes()


def test_the_second_format_opens_and_resumes(tmp_path, monkeypatch):
    """Two exports, and two paused runs: a graft with its own part, and one with masks. Never make them again."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("format-2"), tmp_path / "second"))
    expected = json.loads(Path("expected.json").read_text())
    for model, logits in expected["logits"].items():
        found = load_model(model, trust_code=True)(torch.tensor([expected["tokens"]])).logits[0, -1, :8]
        assert found.tolist() == pytest.approx(logits, abs=1e-5)
    for run, went_on in ("run", expected["rows"]), ("masked", expected["masked"]):
        command("train", run)
        for ours, theirs in zip(rows(run), went_on, strict=True):
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)
