"""W&B's own client, offline, and the records that it would upload."""

import json
import os
import shutil
import struct
from pathlib import Path

import pytest
import wandb
from jobs import children, is_running, wait_for
from runs import rows, run, saved_steps
from wandb.proto.wandb_internal_pb2 import Record

from ncp.errors import InputError
from ncp.launch.config import Recipe
from ncp.train.trainer import Trainer

LOGGED = {"log.wandb_project": "test", "checkpoint.every": 2, "data.held_out.windows": 0}
BLOCK, HEADER = 2**15, 7


@pytest.fixture(autouse=True)
def own_helper_process(monkeypatch, tmp_path):
    for kind in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    yield
    wandb.teardown()


def records(path):
    """The file is a LevelDB log: blocks of pieces, each with a checksum, a length and its place in a record."""
    content, at, record = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, place = struct.unpack_from("<IHB", content, at)
        record += content[at + HEADER : (at := at + HEADER + length)]
        if place in (1, 4):  # whole, or last
            yield Record.FromString(record)
            record = b""


def uploads(run_dir):
    """The id of each part of the run, and all their rows by W&B's own step."""
    ids, history = [], []
    for path in sorted(Path(run_dir).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime):
        for record in records(path):
            if record.HasField("run"):
                ids.append(record.run.run_id)
                assert "launch" not in {item.key for item in record.run.config.update}
            if record.HasField("history"):
                row = {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }
                history.append((record.history.step.num, row))
    return ids, history


def test_a_resume_from_an_earlier_step_continues_one_run_with_the_new_values(shards, tmp_path):
    run_dir = run(shards, tmp_path / "run", LOGGED | {"train.stop_at": 4})
    shutil.rmtree(run_dir / "checkpoints" / "step-00000004")
    run(shards, run_dir, LOGGED | {"optim.lr": 0.02})
    ids, history = uploads(run_dir)
    assert ids == 2 * [json.loads((run_dir / "run.json").read_text())["id"]]
    assert [row["step"] for _, row in history] == [1, 2, 3, 4, 3, 4, 5, 6]
    assert [own for own, _ in history] == list(range(1, 9)), "W&B drops a row whose own step does not rise"
    assert {row["step"]: row["loss/ntp"] for _, row in history} == {
        row["step"]: row["loss/ntp"] for row in rows(run_dir)
    }


def test_the_run_outlives_the_helper_process(shards, tmp_path, monkeypatch, capsys):
    original, before = Trainer.train_on, set(children(os.getpid()))

    def train_on(self, *arguments):
        if self.step == 1:
            new = set(children(os.getpid())) - before
            (helper,) = (pid for pid in new if Path(f"/proc/{pid}/comm").read_text() == "wandb-core\n")
            os.kill(helper, 9)
            wait_for(lambda: not is_running(helper))
        return original(self, *arguments)

    monkeypatch.setattr(Trainer, "train_on", train_on)
    assert saved_steps(run(shards, tmp_path / "run", LOGGED)) == [4, 6]
    assert capsys.readouterr().out.count("W&B stopped") == 1


def test_an_outage_stops_a_new_run_but_not_one_that_resumes(shards, tmp_path, monkeypatch):
    original = wandb.init

    def unreachable(**options):
        if options.get("mode") != "offline":
            raise wandb.errors.CommError("timed out")
        return original(**options)

    monkeypatch.setattr(wandb, "init", unreachable)
    with pytest.raises(InputError, match="W&B did not start: timed out"):
        run(shards, tmp_path / "run", LOGGED)
    run(shards, tmp_path / "run", LOGGED | {"log.wandb_project": None, "train.stop_at": 4})
    _, history = uploads(run(shards, tmp_path / "run", LOGGED))
    assert [row["step"] for _, row in history] == [5, 6]


def test_scores_join_the_row_of_their_step(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(Recipe, "scorer", lambda *_: lambda *_: {"eval/quiz": 0.25})
    run(shards, tmp_path / "run", LOGGED | {"eval.every": 4})
    wandb.teardown()
    for found in rows(tmp_path / "run"), [row for _, row in uploads(tmp_path / "run")[1]]:
        assert [row["step"] for row in found if "eval/quiz" in row and "loss/ntp" in row] == [4, 6]
