"""`data.mask_documents` through the real loop."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from documents import MASKED, documents_of, write_documents
from runs import assert_same_run, rows, run, saved_state, small_recipe
from stored_models import TEXT, text_model

from ncp.analysis.eval.evaluation import Request, evaluate
from ncp.analysis.experiments.records import Run
from ncp.errors import InputError
from ncp.launch.recipe import load_recipe
from ncp.model import load_model
from ncp.model.cost import flops_per_token
from ncp.model.storage.loading import open_model
from ncp.train.datasets import open_dataset
from ncp.train.history import cost_of
from ncp.train.loop import train
from ncp.train.trainer import Trainer

PARTS = Path(__file__).parents[1] / "support/own_parts.py"


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    sources = {f"data.sources.{name}": write_documents(folder / name, seed=seed) for seed, name in enumerate("ab")}
    return MASKED | sources | {"data.paths": "[]", "log.every": 1}


@pytest.fixture(scope="module")
def masked(settings, tmp_path_factory):
    return run(None, tmp_path_factory.mktemp("masked"), settings)


def unmasked_data(settings):
    return open_dataset(small_recipe(None, "unused", settings | {"data.mask_documents": False}))


def test_padding_counts_as_no_token_and_masked_attention_as_no_work(masked, settings):
    data, config = unmasked_data(settings), open_model(masked).config
    batch = data.read([data.window(position) for position in range(30)])
    lengths = [[len(each) for each in documents_of(window, 4)] for window in batch.tokens]
    kept, last = np.array([sum(each) for each in lengths]), rows(masked)[-1]
    assert (last["tokens"], last["displaced_tokens"]) == (kept.sum(), 30 * 42 - kept.sum())
    assert [last["tokens/a"], last["tokens/b"]] == [kept[batch.sources == source].sum() for source in (0, 1)]

    whole = flops_per_token(config, 42)
    attention = sum(flops_per_token(config, each).attention * each for row in lengths for each in row)
    expected = (whole.matrices + whole.kernels) * kept.sum() + attention
    assert expected < whole.total * kept.sum()
    assert [cost_of(open_model(masked)).flops, Run(masked).spent("flop")[-1]] == pytest.approx([expected] * 2)


@torch.no_grad()
def test_validation_and_ncp_eval_give_the_loss_of_each_document_alone(masked, settings):
    model, windows = load_model(masked), unmasked_data(settings).held_out(0, 1)
    losses = {0: [], 1: []}
    for window, source in zip(windows.tokens, windows.sources, strict=True):
        for each in map(torch.tensor, documents_of(window, 4)):
            losses[source] += F.cross_entropy(model(each[None]).logits[0, :-1], each[1:], reduction="none").tolist()
    found, last = evaluate(Request(masked))["losses"], rows(masked)[-1]
    for source, name in enumerate("ab"):
        expected = pytest.approx(np.mean(losses[source]), rel=1e-5)
        assert last[f"val/ntp/{name}"] == expected and found[f"held out: {name}"]["loss"] == expected


def test_a_resume_keeps_the_counts_and_refuses_other_masks(masked, settings, tmp_path):
    run(None, tmp_path, settings | {"train.stop_at": 3})
    with pytest.raises(InputError, match=r"data\.mask_documents changed"):
        run(None, tmp_path, settings | {"data.mask_documents": False})
    assert_same_run(run(None, tmp_path, settings), masked)


def test_a_branch_that_goes_on_has_the_cost_of_the_whole_run(masked, settings, tmp_path):
    run(None, tmp_path / "first", settings | {"train.stop_at": 3})
    run(None, tmp_path / "second", settings | {"train.init_from": tmp_path / "first", "train.init_with": "progress"})
    ours, whole = (cost_of(open_model(each)) for each in (tmp_path / "second", masked))
    assert (ours.tokens, ours.flops) == pytest.approx((whole.tokens, whole.flops))
    assert rows(tmp_path / "second")[-1]["tokens/a"] == rows(masked)[-1]["tokens/a"]


def test_a_part_that_mixes_positions_by_itself_is_refused(settings, tmp_path):
    block = {"model.parts.block.file": PARTS, "train.steps": 1}
    with pytest.raises(InputError, match=r"data\.mask_documents would change .* Convolving may mix"):
        run(None, tmp_path / "a", settings | block | {"model.parts.block.class_name": "Convolving"})
    pooling = {"model.parts.pooling.file": PARTS, "model.parts.pooling.class_name": "Lagging"}
    with pytest.raises(InputError, match="Lagging may mix"):
        run(None, tmp_path / "c", settings | pooling)
    assert rows(run(None, tmp_path / "b", settings | block | {"model.parts.block.class_name": "PreNormBlock"}))


def test_packed_pairs_train_as_padded_ones_do(tmp_path, monkeypatch):
    base, chance = text_model(tmp_path / "base"), np.random.default_rng(0)
    lengths = chance.choice([3, 8, 15, 60], (60, 2))
    pairs = [{"prompt": f"{n} {TEXT[:a]}", "response": TEXT[n : n + b]} for n, (a, b) in enumerate(lengths)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    seen, train_on = [], Trainer.train_on

    def watched(self, parts, *rest):
        seen.extend(each.tokens.shape for each in parts.micro_batches)
        return train_on(self, parts, *rest)

    monkeypatch.setattr(Trainer, "train_on", watched)
    keys = f"train.init_from={base}", f"data.pairs.a.paths={tmp_path}/pairs.jsonl", "data.seq_len=160", "log.every=1"
    keys += "train.steps=3", "train.batch_size=7", "train.micro_batch_size=4", "adapt.method=full", "optim.eps=1e-4"
    for masks in False, True:
        train(load_recipe("adapt-small", [*keys, f"run.dir={tmp_path / str(masks)}", f"data.mask_documents={masks}"]))
    padded, packed = seen[:6], seen[6:]
    assert any(shape[0] == 1 for shape in packed)
    assert all(ours.numel() <= theirs.numel() for ours, theirs in zip(packed, padded, strict=True))
    torch.testing.assert_close(*(saved_state(tmp_path / each) for each in ("False", "True")), atol=1e-5, rtol=1e-3)
    for ours, theirs in zip(rows(tmp_path / "True"), rows(tmp_path / "False"), strict=True):
        for key in "tokens", "loss/ntp", "loss/ncp", "loss/vq", "grad_norm":
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4)
