"""Commands that do not train run no file that a run folder names, unless they are given --trust-code."""

import json
import os
import shutil

import pytest
from runs import run
from stored_models import command

from ncp.errors import InputError
from ncp.launch import load_recipe
from ncp.model import user_code

PART = """import os
from ncp.model.parts import Pooling

os.environ["THEIR_CODE_RAN"] = "1"


class Theirs(Pooling):
    pass
"""


@pytest.fixture(scope="module")
def theirs(shards, tmp_path_factory):
    """A folder with a run that has a part of its own, and a branch of it that stores train.trust_code=true."""
    folder = tmp_path_factory.mktemp("theirs")
    (folder / "pooling.py").write_text(PART)
    part = {"model.parts.pooling.file": folder / "pooling.py", "model.parts.pooling.class_name": "Theirs"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THEIR_CODE_RAN", "")
        run(shards, folder / "run", part | {"train.steps": 1})
    (folder / "branch").mkdir()
    (folder / "branch/run.json").write_text("{}")
    settings = {"data": {"paths": str(shards), "dtype": "uint16", "mask_documents": True, "eos_id": 1}}
    settings |= {
        "model": {"vocab_size": 67},
        "extends": "tiny",
        "train": {"init_from": str(folder / "run"), "trust_code": True},
    }
    (folder / "branch/recipe.yaml").write_text(json.dumps(settings))
    (folder / "branch/sweep.yaml").write_text(json.dumps({"recipes": "tiny", "set": part}, default=str))
    (folder / "extends.yaml").write_text("extends: run/recipe.yaml")
    (folder / "sweep.yaml").write_text("recipes: run/recipe.yaml")
    (folder / "own.yaml").write_text("extends: tiny\nmodel: {parts: {pooling: {file: pooling.py, class_name: Theirs}}}")
    return folder


@pytest.fixture
def has_run(theirs, monkeypatch):
    monkeypatch.chdir(theirs)
    monkeypatch.setenv("THEIR_CODE_RAN", "")
    monkeypatch.setattr(user_code, "_loaded", {})
    return lambda: bool(os.environ["THEIR_CODE_RAN"])


@pytest.mark.parametrize(
    "words",
    [
        "plan run",
        "plan run/recipe.yaml",
        "plan extends.yaml",
        "plan sweep.yaml",
        "plan branch/recipe.yaml",
        "sweep sweep.yaml --dry-run",
        "sweep branch/sweep.yaml model.vocab_size=67 --dry-run",
        "submit run --dry-run",
    ],
)
def test_a_command_that_needs_their_code_asks_first(has_run, words):
    with pytest.raises(InputError, match="--trust-code"):
        command(*words.split())
    assert not has_run()
    command(*words.split(), "--trust-code")
    assert has_run()


@pytest.mark.parametrize("words", ["data run", "data branch", "fetch run", "fetch branch"])
def test_a_command_that_does_not_need_their_code_runs_none(has_run, words):
    command(*words.split())
    assert not has_run()


def test_fetch_asks_before_it_loads_a_task_file_that_a_run_names(has_run, tmp_path):
    shutil.copytree("branch", tmp_path / "run")
    (tmp_path / "run/recipe.yaml").write_text("extends: tiny\neval: {tasks: quiz.yaml}")
    with pytest.raises(InputError, match=r"quiz\.yaml.*--trust-code"):
        command("fetch", tmp_path / "run")


@pytest.mark.parametrize("act", [lambda: command("plan", "own.yaml"), lambda: load_recipe("run")], ids=["own", "train"])
def test_your_own_recipe_and_training_need_no_option(has_run, act):
    act()
    assert has_run()
