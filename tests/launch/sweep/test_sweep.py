"""Sweeps that train, stop and resume."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import typer
from runs import assert_same_run, ncp, overrides, run, saved_steps, write_shards

from ncp.errors import InputError
from ncp.launch.commands.compare import compare
from ncp.launch.commands.sweep import sweep
from ncp.launch.recipe import load_recipe
from ncp.launch.slurm import submit as slurm
from ncp.launch.sweep import compilation, execution
from ncp.train.loop import train


@pytest.fixture
def start(tmp_path, shards):
    (tmp_path / "pair.yaml").write_text("recipes: tiny\nrungs: [plain, ncp]\nseeds: [3]")

    def run_sweep(changes=None, **options):
        sweep(str(tmp_path / "pair.yaml"), overrides(shards, tmp_path / "out", changes), **options)

    return run_sweep


@pytest.fixture
def started(monkeypatch):
    """Runs train in this process, and the list gets their names."""
    names = []

    def train_here(planned, jobs):
        names.append(planned.entry.folder)
        train(load_recipe(planned.arguments[0], planned.arguments[1:]))
        return subprocess.Popen(["true"])

    monkeypatch.setattr(execution, "_start", train_here)
    return names


@pytest.mark.slow
def test_a_failed_run_spares_the_others_and_only_it_is_done_again(start, tmp_path, shards, capsys, request):
    out = tmp_path / "out"
    (out / "plain_seed3").mkdir(parents=True)
    (out / "plain_seed3/recipe.yaml").write_text("somebody's file")
    with pytest.raises(typer.Exit) as ending:
        start(jobs=2)
    assert ending.value.exit_code == 1 and "1 of 2 runs are unfinished" in capsys.readouterr().out
    assert "not a run folder" in (out / "plain_seed3/train.log").read_text()
    assert_same_run(out / "ncp_seed3", run(shards, tmp_path / "alone", {"run.seed": 3}))

    (out / "plain_seed3/recipe.yaml").unlink()
    started = request.getfixturevalue("started")
    start()
    start()
    assert started == ["plain_seed3"]
    capsys.readouterr()
    compare([str(out)], as_json=True)
    assert [(each["name"], each["finished"]) for each in json.loads(capsys.readouterr().out)["groups"]] == [
        ("plain", 1),
        ("ncp", 1),
    ]


def test_a_signal_saves_the_running_one_and_starts_no_more(start, tmp_path, shards):
    settings = overrides(shards, tmp_path / "out", {"train.steps": 100_000})
    command = [sys.executable, "-m", "ncp.launch", "sweep", tmp_path / "pair.yaml", *settings]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        metrics, deadline = tmp_path / "out/plain_seed3/metrics.jsonl", time.monotonic() + 200
        while not (metrics.exists() and metrics.stat().st_size):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        process.terminate()
        assert process.wait(200) == 1
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    assert saved_steps(tmp_path / "out/plain_seed3") and not (tmp_path / "out/ncp_seed3").exists()


@pytest.mark.slow
def test_paused_runs_resume_on_moved_shards_but_not_under_other_settings(start, started, tmp_path, shards):
    start({"train.stop_at": 2})
    for changes, message in (
        ({"optim.lr": 0.5}, "optim.lr was 0.005, is 0.5"),
        ({"data.paths": write_shards(tmp_path / "other", seed=1)}, "shards of source .* changed"),
        ({"data.held_out.windows": 5}, "held-out text changed"),
    ):
        with pytest.raises(InputError, match=message):
            start(changes)
    assert len(started) == 2
    start({"data.paths": shutil.copytree(shards, tmp_path / "moved" / shards.name), "train.timeout_minutes": 5})
    assert_same_run(tmp_path / "out/ncp_seed3", run(shards, tmp_path / "alone", {"run.seed": 3}))


def test_slurm_gets_the_runs_that_are_neither_finished_nor_queued(start, tmp_path, shards, monkeypatch):
    (tmp_path / "pair.yaml").write_text("recipes: tiny\nrungs: ncp\nseeds: [1, 2, 3]")
    run(shards, tmp_path / "out/ncp_seed1", {"run.seed": 1})
    submitted = []
    monkeypatch.setattr(slurm, "is_queued", lambda recipe: recipe.run.seed == 2)
    monkeypatch.setattr(slurm, "submit", submitted.append)
    start({"launch.nodes": 2}, slurm=True)
    assert [(each.run.dir, each.launch.nodes) for each in submitted] == [(str(tmp_path / "out/ncp_seed3"), 2)]


def test_a_dry_run_and_bad_shards_write_nothing(start, tmp_path, capsys):
    start(dry_run=True)
    assert capsys.readouterr().out.count("step 0 of 6") == 2
    with pytest.raises(InputError, match="nowhere"):
        start({"data.paths": tmp_path / "nowhere"})
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_run_that_diverged_is_named_and_not_run_again(shards, tmp_path):
    (tmp_path / "rates.yaml").write_text("recipes: tiny\ngrid: {optim.lr: [1e30]}\n")
    first, second = (
        ncp("sweep", tmp_path / "rates.yaml", *overrides(shards, tmp_path / "runs"), check=False) for _ in "ab"
    )
    assert (first.returncode, second.returncode) == (1, 1) and "the run diverged" in first.stderr
    assert "Diverged, and not run again: tiny_optim.lr-1e30_seed0" in second.stdout and "[1/1]" not in second.stdout


def test_an_edit_of_the_file_prunes_nothing(start, started, tmp_path, capsys):
    start({"checkpoint.every": 1, "checkpoint.keep": 9, "train.stop_at": 2})
    assert "paused" in capsys.readouterr().out
    with (tmp_path / "pair.yaml").open("a") as file:
        file.write("\nset: {checkpoint.keep: 1, checkpoint.every: 1}")
    with pytest.raises(InputError, match=r"checkpoint\.keep was 9, is 1"):
        start()
    assert saved_steps(tmp_path / "out/ncp_seed3") == [1, 2]
    start({"checkpoint.keep": 2})
    assert saved_steps(tmp_path / "out/ncp_seed3") == [5, 6]


@pytest.mark.parametrize("too_short", ["plain", "nothing"])
def test_a_cpu_compiles_all_the_runs_of_a_sweep_or_none(too_short, start, monkeypatch):
    given = []
    monkeypatch.setattr(compilation, "compiling_pays", lambda recipe, _: not recipe.run.name.startswith(too_short))
    monkeypatch.setattr(execution, "run_here", lambda runs, _: given.extend(runs) or [])
    start()
    expected = False if too_short == "plain" else None
    assert [load_recipe(each.arguments[0], each.arguments[1:]).train.compile for each in given] == [expected] * 2
