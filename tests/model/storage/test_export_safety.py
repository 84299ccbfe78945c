"""Exporting beside a running job or another export, into a folder that must stay, and after a kill."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import GOLDEN
from runs import run
from stored_models import command, small_tokenizer

from ncp.errors import InputError
from ncp.model import export_model, load_model
from ncp.model.storage import export, loading
from ncp.model.storage.checkpoint import Checkpoint
from ncp.model.storage.tokenizer import tokenizer_of

SOURCE = GOLDEN / "released" / "model"
#: Fills a folder with the files a and b, and dies without any cleanup at the given point.
KILLED = """
import os, shutil, sys
from pathlib import Path
from ncp.model.storage.staging import filling

out, when, move = Path(sys.argv[1]), sys.argv[2], shutil.move
shutil.move = lambda *paths: (move(*paths), os._exit(9))
with filling(out, last="b") as folder:
    for name in "ab":
        (folder / name).write_text("old")
    if when == "writing":
        os._exit(9)
"""


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_working_folder_or_a_mount_point_is_filled_and_not_replaced(tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (out / "lost+found").mkdir()
    monkeypatch.chdir(out)
    inode, parent_changed = out.stat().st_ino, tmp_path.stat().st_mtime_ns
    command("export", SOURCE, "--out", ".")
    assert (out.stat().st_ino, tmp_path.stat().st_mtime_ns) == (inode, parent_changed)
    assert not [name for name in os.listdir() if name.startswith(".")]
    torch.testing.assert_close(load_model(".").state_dict(), load_model(SOURCE).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("exists", "when"), [(False, "writing"), (True, "writing"), (True, "moving")])
def test_a_killed_export_is_finished_by_a_repeat_that_leaves_no_litter(exists, when, tmp_path):
    out = tmp_path / "exports" / "out"
    if exists:
        out.mkdir(parents=True)
    assert subprocess.run([sys.executable, "-c", KILLED, out, when]).returncode == 9
    assert out.exists() == exists and not (out / "b").exists()
    export_model(SOURCE, out)
    export_model(SOURCE, tmp_path / "unbroken")
    assert (names_in(out.parent), names_in(out)) == (["out"], names_in(tmp_path / "unbroken"))


def test_a_second_export_to_the_same_folder_is_refused_and_harms_nothing(tmp_path, monkeypatch):
    save_file = export.save_file

    def save_beside_a_rival(*arguments):
        save_file(*arguments)
        with pytest.raises(InputError, match="another job"):
            export_model(SOURCE, tmp_path / "out")

    monkeypatch.setattr(export, "save_file", save_beside_a_rival)
    export_model(SOURCE, tmp_path / "out")
    assert load_model(tmp_path / "out") and names_in(tmp_path) == ["out"]


@pytest.fixture(scope="module")
def trained(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    small_tokenizer().save(folder / "tokenizer")
    changes = {"train.steps": 2, "checkpoint.every": 1, "data.held_out.windows": 0, "model.vocab_size": 290}
    return run(shards, folder / "run", changes | {"data.tokenizer": folder / "tokenizer"})


def test_an_opened_checkpoint_is_exported_although_its_run_prunes_it(trained, tmp_path, monkeypatch):
    copy = shutil.copytree(trained, tmp_path / "run")

    def open_and_prune(*arguments):
        stored = loading.open_model(*arguments)
        shutil.rmtree(stored.path)
        return stored

    monkeypatch.setattr(export, "open_model", open_and_prune)
    export_model(copy, tmp_path / "out")
    torch.testing.assert_close(
        load_model(tmp_path / "out").state_dict(), load_model(trained).state_dict(), atol=0, rtol=0
    )
    assert tokenizer_of(loading.open_model(tmp_path / "out")) == tokenizer_of(loading.open_model(trained))


def test_a_run_opens_at_its_next_checkpoint_if_the_newest_is_pruned_meanwhile(trained, tmp_path, monkeypatch):
    copy, hold = shutil.copytree(trained, tmp_path / "run"), Checkpoint.hold
    newer = Path(shutil.move(copy / "checkpoints/step-00000002", tmp_path))

    def save_and_prune_first(self):
        if newer.exists():
            shutil.move(newer, copy / "checkpoints")
            shutil.rmtree(self.path)
        hold(self)

    monkeypatch.setattr(Checkpoint, "hold", save_and_prune_first)
    assert loading.open_model(copy).step == 2
