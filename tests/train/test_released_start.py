"""Runs that start from a model made elsewhere."""

import math
import shutil

import pytest
import torch
from model_workers import train_and_count_reads
from models import GOLDEN
from runs import on_ranks, rows, run, saved_state
from stored_models import TEXT, command, text_model

from ncp.errors import InputError
from ncp.launch.recipe import load_recipe
from ncp.model import load_model
from ncp.model.storage.folder import ModelFolder
from ncp.model.weights import parameter_shapes
from ncp.train.loop import train

RELEASED = GOLDEN / "released" / "model"
START = 700_000


def continuation(shards, run_dir, *more):
    local = "data.mix=null data.held_out.mix=null data.tokenizer=null data.dtype=uint16 data.seq_len=18"
    small = (
        f"data.held_out.windows=4 train.batch_size=4 train.micro_batch_size=null log.every=1 train.stop_at={START + 3}"
    )
    given = [f"train.init_from={RELEASED}", f"train.start_step={START}", f"data.paths={shards}", f"run.dir={run_dir}"]
    return load_recipe("ncp-8.9b-continue", [*local.split(), *small.split(), *given, *more])


def test_the_continuation_recipe_needs_its_checkpoint_and_step():
    with pytest.raises(InputError, match=r"train.init_from=\.\.\. train.start_step=\.\.\."):
        load_recipe("ncp-8.9b-continue")


def test_a_released_checkpoint_goes_on_at_its_step_and_warms_up_again(shards, tmp_path):
    train(continuation(shards, tmp_path / "run"))
    steps = [row for row in rows(tmp_path / "run") if "lr" in row]
    assert [row["step"] for row in steps] == [START + 1, START + 2, START + 3]
    for taken, row in enumerate(steps, 1):
        cosine = (1 + math.cos(math.pi * (row["step"] - 2000) / (1_430_512 - 2000))) / 2
        assert row["lr"] == pytest.approx(6e-5 * (0.1 + 0.9 * cosine) * taken / 2000)

    before, after = load_model(RELEASED), load_model(tmp_path / "run")
    assert after.config == before.config
    torch.testing.assert_close(after.state_dict(), before.state_dict(), atol=1e-5, rtol=0)
    assert not torch.equal(after.head.weight, before.head.weight)
    assert "released NCP-ArchPreview format" in command("export", tmp_path / "run", "--out", tmp_path / "out")


def test_each_rank_reads_only_its_rows(shards, tmp_path):
    reads = on_ranks(2, train_and_count_reads, continuation(shards, tmp_path / "two"))
    whole = sum(map(math.prod, parameter_shapes(ModelFolder(RELEASED).config).values()))
    assert all(0.45 * whole < read.total() < 0.52 * whole for read in reads)
    state = load_model(RELEASED).state_dict()
    trained = saved_state(tmp_path / "two")
    torch.testing.assert_close({name: trained[name] for name in state}, state, atol=1e-5, rtol=0)


def test_a_faulty_folder_stops_the_run_by_name(shards, tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "model")
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"meanpooling"', '"last"'))
    with pytest.raises(InputError, match="conceptlm_chunk_merge_method"):
        train(continuation(shards, tmp_path / "run", f"train.init_from={folder}"))


def test_shards_of_another_tokenizer_are_refused(tmp_path):
    model = text_model(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT[::-1] * 60)
    command("tokenize", tmp_path / "text.txt", "--out", tmp_path / "other", "--train-vocab", 280)
    command("tokenize", tmp_path / "text.txt", "--out", tmp_path / "same", "--tokenizer", model)
    changes = {"train.init_from": model, "train.steps": 3}
    with pytest.raises(InputError, match="is not that of the shards"):
        run(tmp_path / "other", tmp_path / "refused", changes)
    assert rows(run(tmp_path / "same", tmp_path / "run", changes))[-1]["step"] == 3
