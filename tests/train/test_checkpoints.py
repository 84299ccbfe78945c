import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import mishaps
import pytest
import torch
import workers
from jobs import wait_for
from runs import assert_same_run, on_ranks, results, rows, run, saved_steps, small_recipe

from ncp.errors import InputError
from ncp.model.storage.manifest import manifest_digest
from ncp.train import checkpoint
from ncp.train.folder import RunFolder
from ncp.train.trainer import Trainer

EVERY_OTHER = {"checkpoint.every": 2, "log.validate_every": None, "data.held_out.windows": 0}
NEWEST = Path("checkpoints", "step-00000006")


@pytest.fixture(scope="module")
def reference(shards, tmp_path_factory):
    return run(shards, tmp_path_factory.mktemp("reference"), EVERY_OTHER)


@pytest.fixture
def copy(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


@pytest.fixture
def paused(shards, tmp_path):
    return run(shards, tmp_path / "run", EVERY_OTHER | {"train.stop_at": 5})


def after_step(monkeypatch, step, action):
    original = Trainer.train_on

    def train_on(self, *arguments):
        measured = original(self, *arguments)
        if self.step == step:
            action(self)
        return measured

    monkeypatch.setattr(Trainer, "train_on", train_on)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size - 1)


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (flip_a_byte, "weights-00000.safetensors"),
        (flip_a_byte, "optimizer-00000.safetensors"),
        (flip_a_byte, "manifest.json"),
        (truncate, "weights-00000.safetensors"),
        (truncate, "manifest.json"),
        (Path.unlink, "weights-00000.safetensors"),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_used(shards, reference, paused, capsys, damage, name):
    newest = paused / "checkpoints/step-00000005"
    damage(newest / name)
    damaged = {path.name: path.read_bytes() for path in newest.iterdir()}
    assert_same_run(run(shards, paused, EVERY_OTHER), reference)
    said, aside = capsys.readouterr().out, paused / "checkpoints" / "damaged-step-00000005-1"
    assert f"Damaged checkpoint: {newest / name}" in said and "Resuming from step 4." in said
    assert {path.name: path.read_bytes() for path in aside.iterdir()} == damaged


def test_damage_that_one_rank_finds_sends_all_back(shards, paused):
    # It is the second file, and so the second rank's.
    flip_a_byte(paused / "checkpoints/step-00000005/optimizer-00000.safetensors")
    run(shards, paused, EVERY_OTHER, ranks=2)
    assert saved_steps(paused) == [4, 6]


@pytest.mark.parametrize("loss", [lambda path: truncate(path / "manifest.json"), shutil.rmtree])
def test_with_no_sound_checkpoint_left_it_does_not_start_afresh(shards, reference, copy, loss):
    for path in list((copy / "checkpoints").iterdir()):
        loss(path)
    for _ in range(2):
        with pytest.raises(InputError, match="no sound checkpoint left"):
            run(shards, copy, EVERY_OTHER)
    assert rows(copy) == rows(reference)


def test_newer_formats_are_refused_and_not_taken_for_damage(shards, copy):
    manifest = json.loads((copy / NEWEST / "manifest.json").read_text()) | {"version": 99}
    (copy / NEWEST / "manifest.json").write_text(json.dumps(manifest | {"sha256": manifest_digest(manifest)}))
    with pytest.raises(InputError, match=r"checkpoint format 99.*upgrade"):
        run(shards, copy, EVERY_OTHER)
    RunFolder(copy).describe(version=99)
    with pytest.raises(InputError, match=r"run format 99.*upgrade"):
        run(shards, copy, EVERY_OTHER)
    assert saved_steps(copy) == [4, 6]


def test_a_checkpoint_is_only_json_and_safetensors(reference):
    names = {path.name for path in (reference / NEWEST).iterdir()}
    assert names == {"manifest.json", "weights-00000.safetensors", "optimizer-00000.safetensors"}


def test_keeps_the_newest_and_milestones_even_of_an_earlier_recipe(shards, tmp_path):
    changes = EVERY_OTHER | {"train.steps": 11, "checkpoint.every": 1}
    run(shards, tmp_path, changes | {"checkpoint.milestone_every": 3, "train.stop_at": 8})
    assert saved_steps(tmp_path) == [3, 6, 7, 8]
    assert saved_steps(run(shards, tmp_path, changes | {"checkpoint.keep": 1, "checkpoint.milestone_every": None})) == [
        3,
        6,
        11,
    ]


def test_saves_by_elapsed_minutes(shards, tmp_path, monkeypatch):
    def half_an_hour_passes(trainer):
        trainer.checkpoints.last_time -= 30 * 60

    after_step(monkeypatch, 3, half_an_hour_passes)
    assert saved_steps(run(shards, tmp_path, EVERY_OTHER | {"checkpoint.every": None, "checkpoint.keep": 9})) == [3, 6]


def test_training_goes_on_while_a_step_is_written_as_it_was(shards, tmp_path, reference, monkeypatch):
    stepped, original = threading.Event(), checkpoint.save_file

    def late(tensors, path):
        wait_for(stepped.is_set)
        original(tensors, path)

    monkeypatch.setattr(checkpoint, "save_file", late)
    after_step(monkeypatch, 6, lambda _: stepped.set())
    run(shards, tmp_path, EVERY_OTHER | {"checkpoint.every": 4})
    for name in "weights-00000.safetensors", "optimizer-00000.safetensors":
        path = Path("checkpoints", "step-00000004", name)
        assert (tmp_path / path).read_bytes() == (reference / path).read_bytes()


def test_with_keep_1_a_whole_checkpoint_exists_at_every_moment_of_a_save(shards, tmp_path):
    run(shards, tmp_path, EVERY_OTHER | {"train.steps": 10, "train.stop_at": 6})
    recipe = small_recipe(shards, tmp_path, EVERY_OTHER | {"train.steps": 10, "checkpoint.keep": 1})
    (seen,) = on_ranks(1, mishaps.train_and_look_before_each_file_operation, recipe)
    assert len(seen) > 30
    assert set(map(tuple, seen)) == {(4, 6), (4, 6, 8), (6, 8), (8,), (8, 10), (10,)}


def test_a_rank_that_cannot_write_fails_the_save_on_all_and_loses_nothing(shards, copy):
    recipe = small_recipe(shards, copy, EVERY_OTHER | {"train.steps": 7, "checkpoint.keep": 1})
    with pytest.raises(InputError, match=r"could not save step 7 .*File too large.*Earlier checkpoints are whole"):
        on_ranks(2, mishaps.train_with_small_files_on_one_rank, recipe, 1, 10_000)
    assert mishaps.sound_steps(copy) == [4, 6] and len(os.listdir(copy / "checkpoints")) == 2


def test_a_folder_that_the_ranks_do_not_share_is_refused(shards, tmp_path):
    with pytest.raises(InputError, match="file system that all nodes share"):
        on_ranks(2, mishaps.train_with_a_disk_for_each_rank, small_recipe(shards, tmp_path))


def test_weights_that_are_not_finite_are_not_saved(shards, tmp_path, monkeypatch):
    after_step(monkeypatch, 4, lambda trainer: trainer.model.head.weight.data.mul_(torch.inf))
    with pytest.raises(InputError, match=r"could not save step 4 .*head\.weight is no longer finite"):
        run(shards, tmp_path, EVERY_OTHER)
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_saves_and_pauses(shards, tmp_path, monkeypatch, number):
    after_step(monkeypatch, 1, lambda _: signal.raise_signal(number))
    before = signal.signal(number, handler := lambda *_: sys.exit("the run did not take the signal"))
    try:
        assert saved_steps(run(shards, tmp_path, EVERY_OTHER)) == [1]
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


def test_rows_that_a_crash_left_half_written_are_dropped(shards, reference, copy):
    shutil.rmtree(copy / NEWEST)
    with (copy / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\0"step": 7}\n{"step": 8, "tok')
    assert results(run(shards, copy, EVERY_OTHER)) == results(reference)


def test_a_folder_with_someone_elses_files_is_left_alone(shards, tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"not a run folder, and holds recipe\.yaml"):
        run(shards, tmp_path)
    assert os.listdir(tmp_path) == ["recipe.yaml"]


def test_the_replicas_share_the_writing_of_a_checkpoint(shards, tmp_path):
    recipe = small_recipe(shards, tmp_path, {"train.shard_size": 2, "train.steps": 2})
    written = on_ranks(4, workers.train_listing_written_files, recipe)
    assert [len(each) for each in written] == [1, 1, 1, 1]
    assert {each[0] for each in written} == {path.name for path in tmp_path.glob("checkpoints/*/*.safetensors")}
