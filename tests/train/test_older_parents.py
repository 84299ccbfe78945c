"""A branch of a run that release 0.2.0 stored, which has no record of what it read."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from runs import rows
from stored_models import command

from ncp.launch.recipe import load_recipe
from ncp.model import TextModel
from ncp.model.storage.loading import open_model
from ncp.train.datasets import consumed_by_older_run, dataset_of
from ncp.train.partial_data import _windows_drawn


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/0.2.0", tmp_path / "project"))


def first_windows(*keys):
    dataset = dataset_of(load_recipe("small.yaml", ["run.dir=new", *keys]))
    return [(Path(each.shard.path).parent.name, each.start) for each in map(dataset.window, range(16))]


def test_an_export_records_what_the_run_read():
    command("export", "runs/base", "--out", "export")
    assert not set(first_windows("train.init_from=export")) & set(first_windows())


def test_an_export_without_the_data_is_not_continued_in_the_same_order():
    Path("shards").rename("away")
    command("export", "runs/base", "--out", "export")
    Path("away").rename("shards")
    assert first_windows("train.init_from=export") != first_windows()
    assert first_windows("train.init_from=export", "train.start_step=2") == first_windows()


@pytest.mark.parametrize(("gone", "left"), [("other", "parts"), ("parts", "other")])
def test_the_sources_that_are_left_are_continued(gone, left):
    shutil.rmtree("runs/base")
    keys = "train.init_from=runs/mix", "data.paths=null", f"data.sources.{left}=shards/{left}"
    stored = open_model("runs/mix")
    (expected,) = (cursor for cursor in consumed_by_older_run(stored).cursors if cursor.name == left)
    windows = first_windows(*keys)
    shutil.rmtree(f"shards/{gone}")
    assert expected in consumed_by_older_run(stored).cursors
    assert first_windows(*keys) == windows
    by_size = replace(stored.data_config(), weights={})
    assert _windows_drawn(stored, by_size, [gone, left], 1000)[left] == expected.drawn


def test_a_graft_of_a_model_with_a_bos_goes_on_with_its_own_shards():
    branch = "run.dir=new", "train.init_from=runs/graft", "train.init_with=progress", "train.stop_at=null"
    command("train", "runs/graft", *branch)
    command("train", "runs/graft")
    assert rows("new")[-1]["loss/ntp"] == pytest.approx(rows("runs/graft")[-1]["loss/ntp"], rel=1e-5)
    assert TextModel.load("new").encode("the lid") == TextModel.load("runs/graft").encode("the lid")
