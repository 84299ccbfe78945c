import json
import os
import shutil
import subprocess
import sys

import pytest
from runs import rows, run
from stored_models import command

from ncp.analysis.experiments.sweep_index import Entry, add_to_index
from ncp.errors import InputError
from ncp.train.trainer import Trainer


def status(*folders):
    found = json.loads(command("status", *folders, "--json"))
    return found[0] if len(found) == 1 else found


def files(folder):
    return {each: each.stat().st_mtime_ns for each in folder.rglob("*") if each.name != "run.lease"}


@pytest.fixture(scope="module")
def paused(shards, tmp_path_factory):
    return run(shards, tmp_path_factory.mktemp("paused"), {"train.stop_at": 4, "checkpoint.every": 2})


@pytest.fixture
def copy(paused, tmp_path):
    return shutil.copytree(paused, tmp_path / "run")


def test_a_paused_run_and_a_finished_one(copy):
    found, last = status(copy), rows(copy)[-1]
    assert (found["state"], found["step"], found["steps"], found["checkpoints"]) == ("paused", 4, 6, [2, 4])
    assert (found["loss"], found["held_out_loss"]) == (last["loss/ntp"], rows(copy)[-2]["val/ntp"])
    assert found["seconds_left"] == pytest.approx(2 * 5 * 18 / last["tokens_per_s"])
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "tokens_per_s": 1')
    assert status(copy) == found
    command("train", copy)
    assert (status(copy)["state"], status(copy)["seconds_left"]) == ("finished", None)
    assert "6 of 6" in command("status", copy)


def test_beside_a_running_job_it_changes_nothing_and_imports_no_pytorch(copy, monkeypatch):
    seen, train_on = [], Trainer.train_on
    script = "import sys; from ncp.launch.cli import app; app(standalone_mode=False); assert 'torch' not in sys.modules"

    def watched(*arguments):
        before = files(copy)
        seen.append(subprocess.check_output([sys.executable, "-c", script, "status", copy, "--json"]))
        assert files(copy) == before
        return train_on(*arguments)

    monkeypatch.setattr(Trainer, "train_on", watched)
    command("train", copy, "train.stop_at=5")
    (found,) = json.loads(seen[0])
    assert found["state"] == "running" and f"process {os.getpid()}" in found["job"]


def test_the_last_error_stays_until_the_run_goes_on(copy, monkeypatch):
    with pytest.raises(InputError):
        command("train", copy, "run.seed=5")
    assert status(copy)["state"] == "paused", "a refused command is no failure of the run"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "train_on", lambda *_: 1 / 0)
        command("train", copy)
    assert (status(copy)["state"], status(copy)["error"]) == ("failed", "ZeroDivisionError: division by zero")
    command("train", copy, "train.stop_at=5")
    assert (status(copy)["state"], status(copy)["error"]) == ("paused", None)


def test_a_run_that_never_began_or_was_killed_has_failed(copy, tmp_path):
    with pytest.raises(InputError):
        run(tmp_path / "missing", tmp_path / "new")
    assert "missing does not exist" in status(tmp_path / "new")["error"]
    script = "import os, sys; from ncp.train.folder import RunFolder; RunFolder(sys.argv[1]).claim(); os._exit(9)"
    subprocess.run([sys.executable, "-c", script, copy])
    assert status(copy)["state"] == "failed" and "was killed" in status(copy)["error"]


def test_slurm_says_what_is_queued_and_its_log_what_went_wrong(copy, tmp_path, monkeypatch):
    (job := copy / "jobs/1").mkdir(parents=True)
    (squeue := tmp_path / "squeue").write_text('#!/bin/sh\necho "$ANSWER"\n')
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("ANSWER", f"7 RUNNING /other/jobs/1/job.sbatch\n12 PENDING {job}/job.sbatch")
    assert (status(copy)["state"], status(copy)["job"]) == ("queued", "job 12")
    monkeypatch.setenv("ANSWER", "")
    log = "Job 12, attempt 1, on a at noon\nerror: old\nJob 12, attempt 2, on a at one\n"
    (job / "slurm.log").write_text(log + "Not requeued: the job was cancelled, or Slurm requeues it itself.\n")
    assert status(copy)["state"] == "paused"
    (job / "slurm.log").write_text(log + "error: no such \x1b[2J shard\nNot requeued: mend the error above.\n")
    assert status(copy)["state"] == "failed" and "no such \\x1b[2J shard" in command("status", copy)


def test_a_folder_of_runs_gives_every_row_though_one_is_damaged(paused, tmp_path):
    for name in "a", "b", "group/c", "d":
        shutil.copytree(paused, tmp_path / name)
    (tmp_path / "b/run.json").write_text("")
    (tmp_path / "d/recipe.yaml").write_text("train: 3")
    (tmp_path / "notes.txt").touch()
    (tmp_path / "empty").mkdir()
    expected = {"a": "paused", "b": "unreadable", "d": "unreadable", "group/c": "paused"}
    for arguments in [tmp_path], list(tmp_path.iterdir()):
        assert {os.path.relpath(each["path"], tmp_path): each["state"] for each in status(*arguments)} == expected
    assert "b/run.json" in command("status", tmp_path)


def test_a_recipe_that_only_its_owner_may_read_leaves_the_row_as_it_is(copy, monkeypatch):
    def refuse(path, typed):
        raise PermissionError(path)

    expected = status(copy)
    monkeypatch.setattr("ncp.launch.status.read_yaml", refuse)
    assert status(copy) == expected


def test_errors_and_names_show_no_secret_and_no_escape_code(shards, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise OSError("cannot reach https://alice:PASSW0RD@host/part.npy?signature=T0KEN \x1b[2J")

    monkeypatch.setattr(Trainer, "train_on", fail)
    with pytest.raises(OSError, match="cannot reach"):
        run(shards, tmp_path, {"run.name": "red\x1b[31m"})
    shown = capsys.readouterr().out + command("status", tmp_path) + command("status", tmp_path, "--json")
    assert "red\\x1b[31m" in shown and "https://host/part.npy" in shown and "\x1b" not in shown
    assert not any(secret in shown + (tmp_path / "run.json").read_text() for secret in ("PASSW0RD", "T0KEN"))


def test_a_sweep_lists_all_its_runs(paused, tmp_path):
    shutil.copytree(paused, tmp_path / "a")
    add_to_index(tmp_path, [Entry("a", "a"), Entry("b", "b")])
    assert [(each["state"], each["step"]) for each in status(tmp_path)] == [("paused", 4), ("paused", 0)]
    with pytest.raises(InputError, match="neither a run's folder"):
        status(tmp_path / "a/checkpoints")
