"""Resuming with changes, and new runs from the checkpoints of old ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from runs import assert_same_run, results, rows, run, saved_state, saved_steps, write_shards

from ncp.errors import InputError
from ncp.launch.recipe import load_recipe
from ncp.model import load_model
from ncp.model.storage.loading import open_model
from ncp.train.distributed.sharding import local
from ncp.train.loop import train
from ncp.train.trainer import Trainer

QUICK = {"checkpoint.every": 2, "checkpoint.keep": None, "data.held_out.windows": 0}
STORED = Path(__file__).parents[1] / "stored/two-ranks"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "run.lock"}


@pytest.fixture(scope="module")
def parent(shards, tmp_path_factory):
    folder = run(shards, tmp_path_factory.mktemp("parent"), QUICK)
    before = contents(folder)
    yield folder
    assert contents(folder) == before, "neither a branch nor a refused resume may change the old run"


@pytest.fixture(scope="module")
def other_shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def steps_taken(monkeypatch):
    """For each step: its tokens, and every weight and optimiser tensor before it."""
    taken, original = [], Trainer.train_on

    def train_on(self, *arguments):
        tensors = [*self.optimizer.parameters.items(), *self.optimizer.tensors()]
        taken.append(
            (arguments[0].micro_batches[0].tokens.tolist(), {name: local(each).clone() for name, each in tensors})
        )
        return original(self, *arguments)

    monkeypatch.setattr(Trainer, "train_on", train_on)
    return taken


def from_step_2(parent, init_with):
    return QUICK | {"train.init_from": parent / "checkpoints" / "step-00000002", "train.init_with": init_with}


@pytest.mark.parametrize("init_with", ["weights", "optimizer"])
def test_branches_onto_new_data_and_a_new_schedule(parent, other_shards, tmp_path, steps_taken, init_with):
    changes = {"train.steps": 2, "train.batch_size": 3, "optim.warmup_steps": 0, "optim.schedule": "linear"}
    run(other_shards, tmp_path, from_step_2(parent, init_with) | changes | {"optim.lr": 0.001})
    expected = saved_state(parent, 2)
    if init_with == "weights":
        expected |= {name: torch.zeros_like(each) for name, each in expected.items() if "/" in name}
    torch.testing.assert_close(steps_taken[0][1], expected, atol=0, rtol=0)
    assert [(row["step"], row["lr"]) for row in rows(tmp_path)] == [
        (1, pytest.approx(0.00055)),
        (2, pytest.approx(1e-4)),
    ]
    manifest = json.loads((tmp_path / "checkpoints" / "step-00000002" / "manifest.json").read_text())
    assert manifest["optimizer"]["updates"] == (2 if init_with == "weights" else 4)


def test_a_branch_with_progress_retraces_its_parent_and_resumes_without_it(shards, parent, tmp_path):
    moved = shutil.copytree(parent, tmp_path / "parent")
    branch = run(shards, tmp_path / "branch", from_step_2(moved, "progress") | {"train.stop_at": 3})
    shutil.rmtree(moved)
    run(shards, branch, from_step_2(moved, "progress"))
    assert results(branch) == results(parent)[2:]
    torch.testing.assert_close(saved_state(branch), saved_state(parent), atol=0, rtol=0)


def test_a_branch_leaves_a_range_of_batches_out(shards, parent, tmp_path, steps_taken):
    run(shards, tmp_path / "all", QUICK | {"train.steps": 8})
    batches = [tokens for tokens, _ in steps_taken]
    branch = run(shards, tmp_path / "branch", from_step_2(parent, "progress") | {"train.skip_batches": "[[4, 5]]"})
    assert [tokens for tokens, _ in steps_taken[8:]] == [batches[n - 1] for n in (3, 6, 7, 8)]
    assert [row["lr"] for row in rows(branch)] == [row["lr"] for row in rows(parent)[2:]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run.seed": 4}, r"run\.seed was 0, is 4.*init_with=optimizer"),
        ({"train.skip_batches": "[[2, 3]]"}, r"train\.skip_batches changed for steps that are done"),
        ({"optim.name": "adamw"}, r"optim\.name is adamw, but .* has the state of muon"),
        ({"train.steps": 2}, r"train\.steps \(2\) must be beyond"),
    ],
)
def test_a_branch_that_cannot_go_on_from_its_parent_is_refused(shards, parent, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run(shards, tmp_path, from_step_2(parent, "progress") | changes)


def test_a_branch_needs_its_own_folder_and_a_sound_parent(shards, parent, tmp_path):
    with pytest.raises(InputError, match=r"a branch needs a run\.dir of its own"):
        run(shards, parent, from_step_2(parent, "weights"))
    damaged = shutil.copytree(parent, tmp_path / "damaged")
    (damaged / "checkpoints" / "step-00000002" / "weights-00000.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"weights-00000\.safetensors has 0 bytes"):
        run(shards, tmp_path / "branch", from_step_2(damaged, "weights"))
    assert saved_steps(damaged) == [2, 4, 6]


def test_the_stage_2_recipe_takes_the_optimiser_and_decays_to_zero(parent, other_shards, tmp_path, steps_taken):
    shipped = load_recipe("ncp-8.9b-stage2")
    assert shipped.train.steps * shipped.tokens_a_step == pytest.approx(100e9, rel=1e-4)
    data = [f"data.paths={other_shards}", "data.dtype=uint16", "data.seq_len=18", "data.held_out.windows=0"]
    data += [f"data.{key}=null" for key in ("mix", "mix_base", "mix_tokenizer", "tokenizer")]
    data += ["data.held_out.mix=null", "data.held_out.mix_tokenizer=null"]
    small = [f"run.dir={tmp_path}", f"train.init_from={parent}", "train.steps=4", "train.batch_size=2", "log.every=1"]
    train(load_recipe("ncp-8.9b-stage2", data + small))
    torch.testing.assert_close(steps_taken[0][1], saved_state(parent), atol=0, rtol=0)
    assert [row["lr"] / shipped.optim.lr for row in rows(tmp_path)] == pytest.approx([0.75, 0.5, 0.25, 0])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.codes": 9, "train.batch_size": 4}, r"model\.codes was 7, is 9; train\.batch_size was 5, is 4"),
        ({"run.seed": 1}, r"run\.seed was 0, is 1"),
        ({"data.seq_len": 20}, r"data\.seq_len"),
        ({"data.held_out.windows": 4}, r"data\.\S+.* changed"),
        ({"optim.name": "adamw"}, r"optim\.name was muon, is adamw"),
        ({"train.skip_batches": "[[2, 2]]"}, r"train\.skip_batches"),
    ],
)
def test_a_changed_resume_is_refused_naming_the_keys(shards, parent, changes, named):
    with pytest.raises(InputError, match=f"cannot resume .*{named}"):
        run(shards, parent, QUICK | {"train.steps": 8} | changes)


def test_other_text_is_refused_and_moved_shards_are_not(shards, other_shards, parent, tmp_path):
    with pytest.raises(InputError, match=r"cannot resume .*shards of source corpus changed"):
        run(other_shards, parent, QUICK | {"train.steps": 8})
    run(shards, tmp_path / "run", QUICK | {"train.stop_at": 3})
    assert_same_run(run(shutil.copytree(shards, tmp_path / "moved"), tmp_path / "run", QUICK), parent)


def test_a_finished_run_is_extended_by_raising_its_steps(shards, tmp_path, capsys):
    schedule = QUICK | {"optim.schedule_steps": 6}
    longer = run(shards, tmp_path / "run", schedule | {"train.steps": 3})
    run(shards, longer, schedule | {"train.steps": 3})
    assert "at step 3 already; raise train.steps" in capsys.readouterr().out
    assert_same_run(run(shards, longer, schedule), run(shards, tmp_path / "whole", schedule))


def test_a_run_of_the_first_format_opens_and_resumes(tmp_path):
    """Never make these files again: they stand for the runs that users have. A new format gets a new folder.

    Two ranks paused the run at step 3. expected.json has what its checkpoint gave then, and the later steps' rows.
    """
    folder = shutil.copytree(STORED / "format-1", tmp_path / "run")
    assert open_model(folder).manifest.version == 1
    expected = json.loads((STORED / "expected.json").read_text())
    logits = load_model(folder)(torch.tensor([expected["tokens"]])).logits[0, -1]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-5)

    here = [f"run.dir={folder}", f"data.paths={STORED / 'shards'}", "train.stop_at=null"]
    train(load_recipe(str(folder / "recipe.yaml"), here))
    for ours, theirs in zip(rows(folder), expected["rows"], strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)
