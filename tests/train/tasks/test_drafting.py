"""A drafter's run: on any ranks, resumed, and then used."""

import re

import pytest
import torch
from runs import assert_same_run, rows, run, saved_state
from stored_models import text_model
from typer.testing import CliRunner

from ncp.errors import InputError
from ncp.launch.cli import app
from ncp.model import Tally, TextModel, export_model, generate, load_drafter, load_model, speculate

DRAFT = {
    "draft.layers": 2,
    "draft.block": 4,
    "draft.mixer_rank": 3,
    "draft.mixer_group": 5,
    "draft.candidates": 4,
    "draft.selector_rank": 7,
    "draft.anchors": 5,
    "train.steps": 4,
}
QUICK = {"train.steps": 60, "optim.lr": 0.03, "log.validate_every": None, "log.every": 60, "checkpoint.every": None}


@pytest.fixture(scope="module")
def target(shards, tmp_path_factory):
    return run(shards, tmp_path_factory.mktemp("target"), QUICK)


def draft(shards, target, run_dir, changes=None, ranks=None):
    return run(shards, run_dir, DRAFT | {"train.init_from": target} | (changes or {}), ranks)


@pytest.fixture(scope="module")
def drafted(shards, target, tmp_path_factory):
    return draft(shards, target, tmp_path_factory.mktemp("drafted"))


def assert_close_runs(first, second):
    torch.testing.assert_close(saved_state(first), saved_state(second), atol=2e-4, rtol=1e-3)
    for ours, theirs in zip(rows(first), rows(second), strict=True):
        for key in ours.keys() & {"loss/draft", "loss/selector", "grad_norm", "val/draft", "val/selector"}:
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4)


def test_a_checkpoint_holds_the_drafter_alone(drafted):
    assert all(name.startswith("drafter.") for name in saved_state(drafted))


def test_a_resumed_run_is_the_same_bit_for_bit_and_keeps_its_graph(shards, target, drafted, tmp_path):
    draft(shards, target, tmp_path, {"train.stop_at": 2})
    with pytest.raises(InputError, match=r"draft\.concept was true, is false"):
        draft(shards, target, tmp_path, {"draft.concept": False})
    assert_same_run(draft(shards, target, tmp_path), drafted)


def test_ranks_micro_batches_and_recomputation_change_nothing(shards, target, drafted, tmp_path):
    draft(shards, target, tmp_path, {"train.stop_at": 3, "train.micro_batch_size": 2}, ranks=2)
    assert_close_runs(draft(shards, target, tmp_path, {"train.recompute": "selective"}), drafted)


def test_bf16_trains_about_as_float32_does(shards, target, drafted, tmp_path):
    last = rows(draft(shards, target, tmp_path, {"train.precision": "bf16"}))[-1]
    assert last["val/draft"] == pytest.approx(rows(drafted)[-1]["val/draft"], rel=0.02)


def test_training_lengthens_what_is_accepted(shards, target, drafted, tmp_path):
    model, prompts, lengths = load_model(target), [[n, n + 1, n + 2] for n in range(1, 60, 6)], []
    for each in drafted, draft(shards, target, tmp_path, QUICK | {"draft.anchors": 16}):
        tally = Tally()
        assert speculate(model, load_drafter(each, target), prompts, 21, tally=tally) == generate(model, prompts, 21)
        lengths.append(tally.accepted_length)
    assert lengths[1] > lengths[0] + 0.3


def test_a_drafter_serves_its_target_and_an_export_of_it_but_no_other(shards, target, drafted, tmp_path):
    export_model(target, tmp_path / "same")
    for same in tmp_path / "same", drafted / "base":
        torch.testing.assert_close(load_drafter(drafted, same).mask, saved_state(drafted)["drafter.mask"])
    other = run(shards, tmp_path / "other", {"train.init_from": target, "train.steps": 1})
    with pytest.raises(InputError, match=r"was trained on .*target.*, not on .*other"):
        load_drafter(drafted, other)
    with pytest.raises(InputError, match="not a drafter"):
        load_drafter(target, target)
    with pytest.raises(InputError, match="holds a drafter, not a model"):
        load_model(drafted)
    with pytest.raises(InputError, match="no run or checkpoint of a drafter"):
        load_drafter(tmp_path / "same", target)


def test_a_run_cannot_both_adapt_and_draft(shards, target, tmp_path):
    with pytest.raises(InputError, match="either adapts"):
        draft(shards, target, tmp_path, {"adapt.method": "vq"})


def test_the_command_prints_the_same_text_and_reports_what_the_drafter_achieved(shards, tmp_path):
    folder = text_model(tmp_path / "model")
    drafter = draft(shards, folder, tmp_path / "run", {"draft.mixer_group": 4})
    for prompts in ["--prompt=The quick"], ["--prompt=The quick", "--prompt=", "--json"]:
        arguments = ["generate", str(folder), "--max-tokens=12", *prompts]
        plain, fast = (CliRunner().invoke(app, each) for each in (arguments, [*arguments, f"--draft={drafter}"]))
        assert fast.stdout == plain.stdout != ""
        assert re.search(r"mean accepted length \d\.\d\d .* \d+\.\d\dx the speed of cached decoding", fast.stderr)
    loaded = TextModel.load(folder, draft=drafter)
    assert loaded.generate(["The quick"], 12) == TextModel.load(folder).generate(["The quick"], 12)
    assert loaded.tally.tokens == 11
