"""Runs that build on a frozen model: what they save, and how they find that model again."""

import shutil

import pytest
from runs import assert_same_run, run, saved_state, saved_steps

from ncp.errors import InputError
from ncp.model.storage.base import weights_digest
from ncp.model.storage.export import export_model
from ncp.model.storage.loading import open_base, open_model

SHORT = {"train.steps": 2, "data.held_out.windows": 0, "checkpoint.keep": 1}


@pytest.fixture(scope="module")
def pretrained(shards, tmp_path_factory):
    return run(shards, tmp_path_factory.mktemp("pretrained"), SHORT | {"model.mtp": True})


def adapt(shards, base, run_dir, stop_at=None):
    return run(shards, run_dir, SHORT | {"train.init_from": base, "adapt.method": "vq", "train.stop_at": stop_at})


@pytest.fixture(scope="module")
def adapted(shards, pretrained, tmp_path_factory):
    return adapt(shards, pretrained, tmp_path_factory.mktemp("adapted"))


def digest(name):
    stored = open_model(name)
    return weights_digest(stored.config, stored)


def test_a_checkpoint_holds_what_was_trained_and_the_digest_of_the_rest(pretrained, adapted):
    trained = {"concepts.codebooks", "concepts.heads.weight", "concepts.heads.bias"}
    assert set(saved_state(adapted)) == {name + state for name in trained for state in ("", "/mean", "/variance")}
    assert open_model(adapted).manifest.base.digest == digest(pretrained)


def test_a_run_resumes_on_an_export_of_its_base_and_on_no_other(shards, pretrained, adapted, tmp_path):
    adapt(shards, pretrained, tmp_path / "run", stop_at=1)
    export_model(pretrained, tmp_path / "same")
    export_model(pretrained, tmp_path / "rounded", "bf16")
    with pytest.raises(InputError, match="rounded has other weights"):
        adapt(shards, tmp_path / "rounded", tmp_path / "run")
    assert_same_run(adapt(shards, tmp_path / "same", tmp_path / "run"), adapted)


def test_a_run_outlasts_the_pruning_of_its_base(shards, pretrained, adapted, tmp_path):
    base = shutil.copytree(pretrained, tmp_path / "base")
    adapt(shards, base, tmp_path / "run", stop_at=1)
    run(shards, base, SHORT | {"model.mtp": True, "train.steps": 3})
    shutil.rmtree(base / "checkpoints/step-00000002")
    assert saved_steps(base) == [3]
    assert_same_run(adapt(shards, base, tmp_path / "run"), adapted)


def test_a_base_is_found_after_a_move_and_missed_in_a_message(shards, pretrained, tmp_path):
    export_model(pretrained, tmp_path / "here" / "model")
    adapt(shards, tmp_path / "here" / "model", tmp_path / "here" / "run")
    there = (tmp_path / "here").rename(tmp_path / "there")
    shutil.rmtree(there / "run" / "base")  # Runs before version 3 kept no copy of a model folder.
    assert open_base(open_model(there / "run")).path == there / "model"
    (there / "model").rename(tmp_path / "model")
    with pytest.raises(InputError, match=r"no longer there.*ln -s NEW_PLACE"):
        open_base(open_model(there / "run"))
    (there / "run" / "base").symlink_to(tmp_path / "model")
    assert open_base(open_model(there / "run")).path == tmp_path / "model"


def test_a_run_outlasts_the_overwriting_of_its_base_folder(shards, pretrained, adapted, tmp_path):
    export_model(pretrained, tmp_path / "model")
    adapt(shards, tmp_path / "model", tmp_path / "run", stop_at=1)
    export_model(adapted, tmp_path / "other")
    shutil.copytree(tmp_path / "other", tmp_path / "model", dirs_exist_ok=True)
    assert_same_run(adapt(shards, tmp_path / "model", tmp_path / "run"), adapted)
