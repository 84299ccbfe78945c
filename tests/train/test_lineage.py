"""A branch knows its ancestors: their data, their stages and their licence, and it outlives them."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from runs import overrides, rows, run, saved_steps, small_recipe
from stored_models import command, family_model

from ncp.data.tokenize import held_out
from ncp.errors import InputError
from ncp.launch.recipe import load_recipe
from ncp.model import export_model, load_model
from ncp.model.storage.loading import open_model
from ncp.train import train
from ncp.train.datasets import dataset_of, dataset_of_run
from ncp.train.optim.schedule import lr_factor
from ncp.train.trainer import Trainer

SHORT = {"train.steps": 2, "log.validate_every": None}
PLAIN = {"model.encoder_layers": 0, "model.concept_layers": 0, "model.routes": "none"}


@pytest.fixture
def read(monkeypatch):
    """Every row that is trained on, in order."""
    found, own_part = [], Trainer.own_part

    def recording(self, batch):
        found.extend(map(tuple, batch.tokens.tolist()))
        return own_part(self, batch)

    monkeypatch.setattr(Trainer, "own_part", recording)
    return found


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    """Two sources of random ids, so that no two windows are equal."""
    folder = tmp_path_factory.mktemp("mix")
    for seed, name in enumerate(["web", "code"]):
        np.random.default_rng(seed).integers(1, 67, 18 * 40).astype("<u2").tofile(folder / f"{name}.npy")
    sources = {f"data.sources.{name}": f"[{folder / name}.npy]" for name in ("web", "code")}
    return SHORT | sources | {"data.paths": "[]", "train.batch_size": 12, "data.weights.code": 1}


@pytest.mark.parametrize("init_with", ["weights", "optimizer", "progress", "export"])
def test_a_branch_with_new_weights_continues_each_source(mix, tmp_path, read, init_with):
    parent = run(None, tmp_path / "parent", mix | PLAIN | {"data.weights.web": 1})
    if init_with == "export":
        export_model(parent, parent := tmp_path / "export")
    steps = 4 if init_with == "progress" else 2
    changes = {"data.weights.web": 3, "train.batch_size": 16, "train.steps": steps, "train.stop_at": steps - 1}
    keys = mix | changes | {"train.init_from": parent, "train.init_with": init_with.replace("export", "weights")}
    planned = command("data", "tiny", *overrides(None, "unused", keys), "model.vocab_size=67", "--step", steps)
    branch = run(None, tmp_path / "branch", keys)
    shutil.rmtree(parent)
    train(load_recipe(branch))
    assert len(set(read)) == len(read) == 24 + 32
    assert " ".join(map(str, read[-1])) in planned and planned == command("data", branch, "--step", steps)
    before = 12 * (init_with == "progress")
    assert [rows(branch)[-1][f"tokens/{name}"] / 18 for name in ("web", "code")] == [before + 24, before + 8]


def test_a_branch_of_a_checkpoint_without_a_record_continues_its_data(tmp_path, read):
    stored = Path(__file__).parents[1] / "stored/two-ranks"
    old = shutil.copytree(stored / "format-1", tmp_path / "old")
    here = [f"data.paths={stored / 'shards'}", "train.stop_at=null"]
    train(load_recipe(old / "recipe.yaml", [*here, f"run.dir={tmp_path / 'new'}", f"train.init_from={old}"]))
    of_branch, read[:] = read[:], []
    train(load_recipe(old, here))
    assert read and of_branch[: len(read)] == read


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder, dice = tmp_path_factory.mktemp("text"), random.Random(0)
    documents = (" ".join(dice.choices(["red", "blue", "lid", "cup", "pan", "salt"], k=20)) for _ in range(600))
    (folder / "notes.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))
    command("tokenize", folder / "notes.jsonl", "--train-vocab", 280, "--held-out", 0.02, "--out", folder / "shards")
    settings = SHORT | PLAIN | {"model.vocab_size": None, "data.seq_len": 16, "data.held_out.windows": 64}
    run(folder / "shards", folder / "short", settings)
    return folder


def test_a_longer_branch_validates_on_the_held_out_documents(text, tmp_path):
    longer = {"train.init_from": text / "short", "data.seq_len": 64, "data.held_out.windows": 64}
    branch = run(text / "shards", tmp_path, SHORT | longer)
    ids = np.fromfile(text / "shards/held-out/part-000000.npy", "<u2").astype(np.int64)
    windows = torch.from_numpy(ids[: len(ids) // 64 * 64]).view(-1, 64)
    assert 0 < len(windows) < 8
    logits = load_model(branch)(windows).logits[:, :-1].transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, windows[:, 1:]).item()
    assert rows(branch)[-1]["val/ntp"] == pytest.approx(expected, abs=1e-5)
    assert dataset_of_run(open_model(branch), "").held_out(0, 1).tokens.tolist() == windows.tolist()


def test_held_out_documents_shorter_than_a_row_are_validated_on_in_shorter_rows(text, tmp_path):
    parent = run(
        text / "shards",
        tmp_path / "all",
        {"train.init_from": text / "short", "data.seq_len": 16, "train.steps": 1, "train.batch_size": 1000},
    )
    branch = run(
        text / "shards",
        tmp_path / "long",
        SHORT | {"train.init_from": parent, "data.seq_len": 1024, "train.batch_size": 1},
    )
    assert json.loads(command("eval", branch, "--json"))["losses"]["held out"]["loss"] == pytest.approx(
        rows(branch)[-1]["val/ntp"], abs=1e-5
    )
    tokens = dataset_of_run(open_model(branch), "").held_out(0, 1).tokens
    assert tokens.tolist() == dataset_of_run(open_model(parent), "").held_out(0, 1).tokens.tolist()


def test_a_corpus_with_a_larger_held_out_share_is_refused_anywhere(text, tmp_path):
    export_model(text / "short", tmp_path / "export")
    for share in 0.01, 0.5:
        tokenizing = "--tokenizer", text / "shards", "--held-out", share, "--out", tmp_path / str(share)
        command("tokenize", text / "notes.jsonl", *tokenizing)
    keys = SHORT | {"train.init_from": tmp_path / "export"}
    assert dataset_of(small_recipe(tmp_path / "0.01", tmp_path / "run", keys)).rows
    with pytest.raises(InputError, match=r"0\.5 was tokenized again since the model was trained on it"):
        run(tmp_path / "0.5", tmp_path / "run", keys)
    with pytest.raises(InputError, match="cannot stand for unseen text"):
        command("eval", tmp_path / "export", "--shards", tmp_path / "0.5")


def test_a_part_of_a_large_corpus_holds_out_no_document_that_was_trained_on(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = (text / "notes.jsonl").read_text().splitlines(keepends=True)
    Path("first.jsonl").write_text("".join(lines[:200]))
    Path("last.jsonl").write_text("".join(lines[200:]))
    with monkeypatch.context() as patch:
        patch.setattr(held_out, "MOST_HELD_OUT_TOKENS", (text / "notes.jsonl").stat().st_size / 4 * 0.005)
        command("tokenize", text / "notes.jsonl", "--tokenizer", text / "shards", "--out", "all")
    parent = run("all", "parent", SHORT | PLAIN | {"model.vocab_size": None})
    export_model(parent, "export")
    keys = SHORT | {"train.init_from": "export", "model.vocab_size": None}
    for name, tokenizer in ("first", "all"), ("last", "export"):
        command("tokenize", f"{name}.jsonl", "--tokenizer", tokenizer, "--out", name)
        assert json.loads(Path(name, "manifest.json").read_text())["settings"]["held_out"] == 0.005
        dataset = dataset_of(small_recipe(name, "branch", keys))
    trained = Path("all/part-000000.npy").read_bytes()
    assert {row.astype("<u2").tobytes() in trained for row in dataset.held_out(0, 1).tokens} == {False}
    command("tokenize", "last.jsonl", "--tokenizer", text / "shards", "--out", "larger")
    with pytest.raises(InputError, match=r"Tokenize the text with --held-out 0\.005"):
        run("larger", "branch", keys)
    assert dataset_of(small_recipe("larger", "branch", keys | {"data.held_out.paths": "larger/held-out"})).rows


def test_a_corpus_that_was_tokenized_again_with_another_file_is_refused(text, tmp_path):
    (more := tmp_path / "more.jsonl").write_text(json.dumps({"text": "salt pan " * 100}) + "\n")
    command("tokenize", text / "notes.jsonl", more, "--tokenizer", text / "shards", "--out", tmp_path / "grown")
    command("tokenize", more, "--tokenizer", text / "shards", "--out", tmp_path / "new")
    keys = SHORT | {"train.init_from": text / "short", "data.seq_len": 16, "model.vocab_size": None}
    with pytest.raises(InputError, match="Tokenize only the new files into a folder of their own"):
        run(tmp_path / "grown", tmp_path / "run", keys)
    assert dataset_of(small_recipe(f"[{text / 'shards'},{tmp_path / 'new'}]", tmp_path / "run", keys)).rows


def test_a_folder_that_was_split_again_since_an_unrecorded_run_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/0.1.0", tmp_path / "project"))
    shutil.rmtree("shards/text")
    command("tokenize", "text.jsonl", "--tokenizer", "tokenizer", "--held-out", 0.6, "--out", "shards/text")
    with pytest.raises(InputError, match="shards/text was tokenized again since"):
        run("shards/text", "branch", SHORT | {"train.init_from": "runs/base"})


def test_the_card_names_the_base_its_licence_and_each_stage_after_all_are_deleted(shards, tmp_path):
    base = tmp_path / "models--owner--Small-1M/snapshots/0123abc"
    family_model(base, "Llama", num_hidden_layers=2)
    (base / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: owner/Earlier\n---\n# Small\n")
    graft = run(shards, tmp_path / "graft", SHORT | {"train.init_from": base, "graft.routes": "all"})
    shutil.rmtree(base)
    assert json.loads(command("plan", graft, "--json"))["parameters"]
    vq = run(shards, tmp_path / "vq", SHORT | {"train.init_from": graft, "adapt.method": "vq", "train.steps": 1})
    shutil.rmtree(graft)
    export_model(vq, tmp_path / "out")
    export_model(tmp_path / "out", tmp_path / "again")
    for folder in "out", "again":
        card = ModelCard.load(tmp_path / folder / "README.md")
        assert (card.data.base_model, card.data.license) == ("owner/Small-1M", "apache-2.0")
        assert "| 1 | graft | 2 | 180 | 18 |\n| 2 | vq adaptation | 1 | 90 | 18 |" in card.text
        assert "| Context | 64 tokens |" in card.text and str(tmp_path) not in card.content
    (tmp_path / "out/lineage.json").write_text('{"version": 1}')
    with pytest.raises(InputError, match=r"lineage\.json is damaged"):
        run(shards, tmp_path / "next", SHORT | {"train.init_from": tmp_path / "out"})


def test_lora_on_lora_on_a_folder_outlives_both(shards, tmp_path):
    family_model(tmp_path / "model", "Llama", num_hidden_layers=2)
    lora = SHORT | {"adapt.method": "lora", "adapt.rank": 2}
    first = run(shards, tmp_path / "first", lora | {"train.init_from": tmp_path / "model"})
    shutil.rmtree(tmp_path / "model")
    whole = run(shards, tmp_path / "whole", lora | {"train.init_from": first})
    second = run(shards, tmp_path / "second", lora | {"train.init_from": first, "train.stop_at": 1})
    expected = load_model(whole).state_dict()
    for folder in first, whole:
        shutil.rmtree(folder)
    train(load_recipe(second))
    torch.testing.assert_close(load_model(second).state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["ncp-190m", "plain-190m", "ncp-1b", "plain-1b"])
@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_the_large_recipes_keep_milestones_and_the_last_step_at_the_peak_rate(name, schedule):
    recipe = load_recipe(name, [f"optim.schedule={schedule}"])
    steps = range(1, recipe.train.steps + 1)
    milestones = list(filter(recipe.is_milestone, steps))
    assert 5 < len(milestones) < 12 and max(step for step in steps if lr_factor(recipe, step) == 1) in milestones


def test_the_step_before_the_decay_is_saved_and_never_pruned(shards, tmp_path):
    keys = {"optim.schedule": "wsd", "optim.decay_fraction": 0.5, "checkpoint.milestone_before_decay": "true"}
    run(shards, tmp_path, PLAIN | keys | {"checkpoint.every": 2, "checkpoint.keep": 1})
    train(load_recipe(tmp_path, ["train.steps=10"]))
    assert saved_steps(tmp_path) == [3, 6, 10]


def test_a_run_that_began_without_milestones_resumes_by_its_bundled_recipe(shards, tmp_path):
    sizes = {"model.decoder_layers": 1, "data.tokenizer": None, "train.micro_batch_size": None}
    small = overrides(shards, tmp_path, SHORT | sizes)
    without = "checkpoint.milestone_every=null", "checkpoint.milestone_before_decay=false"
    train(load_recipe("plain-190m", [*small, *without, "train.stop_at=1"]))
    assert train(load_recipe("plain-190m", small)) == 2
    assert load_recipe(tmp_path).checkpoint.milestone_every is None
