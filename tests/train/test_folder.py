"""The run folder's id, and its rows of metrics."""

import json
import os
import shutil

import pytest
from runs import rows, run

from ncp.errors import InputError
from ncp.train import metrics_file
from ncp.train.folder import RunFolder


def text_of(table):
    return "".join(json.dumps(row) + "\n" for row in table)


@pytest.mark.parametrize("records_inode", [True, False])
def test_a_copy_gets_its_own_id_and_a_moved_run_keeps_its_id(shards, tmp_path, records_inode):
    original = run(shards, tmp_path / "run", {"train.steps": 2, "train.stop_at": 1})
    about = RunFolder(original).about()
    if not records_inode:
        del about["inode"]
        (original / "run.json").write_text(json.dumps(about))
    copy = run(shards, shutil.copytree(original, tmp_path / "copy"), {"train.steps": 2})
    moved = run(shards, original.rename(tmp_path / "moved"), {"train.steps": 2})
    assert RunFolder(copy).about()["id"] != about["id"] == RunFolder(moved).about()["id"]


@pytest.mark.parametrize("block", [1, 7, 1 << 16])
@pytest.mark.parametrize("step", [0, 2, 5, 8, 9])
def test_edits_of_the_metrics_match_those_of_a_list(tmp_path, monkeypatch, block, step):
    monkeypatch.setattr(metrics_file, "BLOCK_BYTES", block)
    folder, table = RunFolder(tmp_path), [{"step": each, "loss": 1 / each} for each in (2, 4, 6, 8)]
    folder.metrics.write_text(text_of(table) + '\0\0"step": 9}\n{"step": 10, "lo')
    assert folder.rows() == table and folder.last_row() == table[-1] and folder.last_row(b"0.25") == table[1]
    folder.forget_after(8)
    folder.add_to_row({"step": step}, {"eval/a": 0.5})
    folder.add_to_row({"step": step}, {"eval/a": 0.7, "eval/b": float("nan")})
    by_step = {step: {"step": step}} | {row["step"]: row for row in table}
    by_step[step] = by_step[step] | {"eval/a": 0.5, "eval/b": None}
    assert rows(tmp_path) == [by_step[each] for each in sorted(by_step)]
    folder.forget_after(step)
    assert rows(tmp_path) == [by_step[each] for each in sorted(by_step) if each <= step]


def test_a_resume_and_new_scores_read_only_the_tail(tmp_path):
    folder, head = RunFolder(tmp_path), "reading this line would raise an error\n"
    folder.metrics.write_text(head + text_of({"step": step} for step in range(1, 6)))
    inode = folder.metrics.stat().st_ino
    folder.forget_after(2)
    folder.add_to_row({"step": 2}, {"eval/a": 1.0})
    assert folder.metrics.read_text() == head + text_of([{"step": 1}, {"step": 2, "eval/a": 1.0}])
    assert folder.metrics.stat().st_ino == inode and folder.about()["repeated_steps"] == 3


def test_a_disk_that_fills_up_while_scores_are_added_keeps_the_row(tmp_path, monkeypatch):
    folder, real = RunFolder(tmp_path), os.pwrite
    folder.append({"step": 1})
    monkeypatch.setattr(os, "pwrite", lambda descriptor, content, offset: real(descriptor, content[:15], offset))
    with pytest.raises(InputError, match="cannot write"):
        folder.add_to_row({"step": 1}, {"eval/a": 1.0})
    assert rows(tmp_path) == [{"step": 1}]
