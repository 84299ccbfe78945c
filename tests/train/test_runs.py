import gzip
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import workers
from runs import (
    assert_same_run,
    on_ranks,
    results,
    rows,
    run,
    saved_state,
    saved_steps,
    small_recipe,
    write_shards,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ncp.data.shards.corpus import Corpus
from ncp.errors import InputError
from ncp.launch.recipe import load_recipe
from ncp.model import load_model
from ncp.model.block import Attention
from ncp.train.trainer import Trainer


@pytest.fixture(scope="module")
def reference(shards, tmp_path_factory):
    return run(shards, tmp_path_factory.mktemp("reference"))


def assert_same_up_to_rounding(first, second):
    for ours, theirs in zip(results(first), results(second), strict=True):
        # A route's weight can have a gradient near AdamW's epsilon, where rounding decides the update.
        assert ours == {
            key: pytest.approx(value, rel=2e-3 if "routes/" in key else 2e-4) for key, value in theirs.items()
        }
    torch.testing.assert_close(saved_state(first), saved_state(second), atol=2e-4, rtol=1e-3)


def test_learns_and_fills_its_folder(shards, tmp_path):
    run(
        shards,
        tmp_path,
        {"train.steps": 40, "optim.lr": 0.02, "log.validate_every": 10, "checkpoint.every": 10},
    )
    logged = rows(tmp_path)
    assert [row["step"] for row in logged] == list(range(1, 41))
    assert logged[-1]["tokens"] == 40 * 5 * 18
    assert logged[-1].keys() >= {"lr", "grad_norm", "tokens_per_s", "mfu", "loss/ntp", "loss/ncp", "loss/vq"}
    assert logged[-1]["val/ntp"] < logged[9]["val/ntp"] < logged[0]["loss/ntp"]
    assert saved_steps(tmp_path) == [30, 40]

    recipe = load_recipe(str(tmp_path / "recipe.yaml"))
    tokens = torch.from_numpy(Corpus(recipe.data, 0, recipe.model.vocab_size).held_out(0, 1).tokens)
    logits = load_model(tmp_path)(tokens).logits
    assert F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]).item() == pytest.approx(logged[-1]["val/ntp"], rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (None, {"train.micro_batch_size": 2}),
        (2, {}),
        (3, {"train.micro_batch_size": 1}),
        (4, {"train.shard_size": 2}),
    ],
)
def test_any_ranks_and_micro_batches_give_the_same_run(shards, tmp_path, reference, ranks, changes):
    assert min(row["grad_norm"] for row in rows(reference)) > 0.3, "clipping must be active"
    assert_same_up_to_rounding(run(shards, tmp_path, changes, ranks), reference)


@pytest.mark.parametrize(("ranks", "optimizer"), [(3, "muon"), (1, "adamw")])
def test_resumes_bit_for_bit_in_every_phase_of_the_schedule(shards, tmp_path, ranks, optimizer):
    changes = {
        "optim.name": optimizer,
        "optim.schedule": "wsd",
        "optim.decay_fraction": 0.4,
        "optim.spike_sigmas": 6,
    }
    whole = run(shards, tmp_path / "whole", changes, ranks)
    for stop_at in 1, 3, 5, None:
        paused = run(shards, tmp_path / "paused", changes | {"train.stop_at": stop_at}, ranks)
        assert saved_steps(paused)[-1] == (stop_at or 6)
    assert_same_run(paused, whole)


def test_multi_token_prediction_under_sharding(shards, tmp_path):
    one, two = (run(shards, tmp_path / str(n), {"model.mtp": True, "train.micro_batch_size": 2}, n) for n in (1, 2))
    assert_same_up_to_rounding(one, two)
    row = rows(two)[0]
    terms = row["loss/ntp"] + 1e-5 * row["loss/z"] + row["loss/ncp"] + row["loss/vq"] + 0.3 * row["loss/mtp"]
    assert row["loss/total"] == pytest.approx(terms)


def test_resumes_on_other_ranks(shards, tmp_path, reference):
    run(shards, tmp_path, {"train.stop_at": 2}, ranks=3)
    run(shards, tmp_path, {"train.stop_at": 4, "train.shard_size": 2}, ranks=4)
    assert_same_up_to_rounding(run(shards, tmp_path), reference)


def test_a_mesh_reads_every_sequence_once_across_a_pause(shards, tmp_path):
    changes = {"train.shard_size": 2, "train.batch_size": 3, "train.skip_batches": "[[2, 3]]"}
    seen = []
    for stop_at in 3, None:
        by_rank = on_ranks(4, workers.train_recording_batches, shards, tmp_path, changes | {"train.stop_at": stop_at})
        seen += [row for step in zip(*by_rank, strict=True) for part in step for row in part]
    recipe = small_recipe(shards, tmp_path)
    order = next(Corpus(recipe.data, 0, recipe.model.vocab_size).batches(0, 24, 0, 1)).tokens.tolist()
    assert seen == order[:3] + order[9:]


def test_a_warning_to_one_rank_saves_the_same_step_on_all(shards, tmp_path):
    assert on_ranks(3, workers.train_with_signal, small_recipe(shards, tmp_path), 2, 4) == [4, 4, 4]
    assert saved_steps(tmp_path) == [4]


@pytest.mark.parametrize(("log_every", "last"), [(1, 2), (100, 3)])
def test_a_warning_late_in_a_step_that_does_not_log_costs_one_more(log_every, last, shards, tmp_path):
    recipe = small_recipe(shards, tmp_path, {"log.every": log_every, "log.validate_every": None})
    assert on_ranks(2, workers.train_with_late_signal, recipe, 1, 2) == [last, last]
    assert saved_steps(tmp_path) == [last]


def test_a_step_that_does_not_log_sends_one_message_and_reads_it_after_its_update(shards, tmp_path):
    recipe = small_recipe(shards, tmp_path, {"log.every": 100, "log.validate_every": None})
    for events in on_ranks(2, workers.train_listing_host_events, recipe):
        quiet = events[events.index("step 1") : events.index("step 6")]
        assert quiet == [each for step in range(1, 6) for each in (f"step {step}", "sent", "update", "awaited")]


def test_bf16_follows_float32_and_keeps_float32_weights(shards, tmp_path, reference):
    run(shards, tmp_path, {"train.precision": "bf16"}, ranks=2)
    losses = [[row["loss/total"] for row in rows(each)] for each in (tmp_path, reference)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert losses[0] != pytest.approx(losses[1], rel=1e-6)
    weight = saved_state(tmp_path)["head.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


def test_steps_that_do_not_log_never_read_the_device(shards, tmp_path, monkeypatch):
    """A tensor that derives from the weights would be on the GPU, and reading one waits for it."""

    reads, steps = [], []

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
                reads.append((steps[-1:], op))
            return op(*args, **kwargs or {})

    class Conversions(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
                # The hosts' own agreements are in float64, which the model never uses.
                reads.extend((steps[-1:], function) for each in tree_leaves(args) if each.dtype != torch.float64)
            return function(*args, **kwargs or {})

    original = Trainer.train_on
    monkeypatch.setattr(
        Trainer, "train_on", lambda self, *arguments: steps.append(self.step + 1) or original(self, *arguments)
    )
    with Operations(), Conversions():
        run(shards, tmp_path, {"log.every": 3, "optim.spike_sigmas": 6, "train.micro_batch_size": 3})
    assert {step for during, _ in reads for step in during} == {3, 6}


def test_logs_attention_logits_and_head_norms(shards, tmp_path):
    run(shards, tmp_path, {"log.attention_every": 6, "train.compile": False})
    recipe, model, seen = small_recipe(shards, tmp_path), load_model(tmp_path), []
    layer = model.decoder.stack.blocks[1].attention
    layer.register_forward_pre_hook(lambda _, args: seen.extend(Attention.project(layer, *args[:2])))
    model(torch.from_numpy(next(Corpus(recipe.data, 0, 67).batches(25, 1, 0, 1)).tokens))
    query, key, _ = (each[0].detach() for each in seen)
    logits = [(query[i] * key[j]).sum(-1).max() / 10**0.5 for i in range(18) for j in range(max(i - 6, 0), i + 1)]
    row = rows(tmp_path)[-1]
    assert row["attention/max_logit/decoder.1"] == pytest.approx(max(logits).item(), rel=1e-5)
    assert row["attention/key_norm/decoder.1"] == pytest.approx(key.norm(dim=-1).mean(0).max().item(), rel=1e-5)
    assert sum(key.startswith("attention/query_norm/") for key in row) == 5


def test_logs_tokens_and_held_out_loss_by_source(shards, tmp_path):
    noise = tmp_path / "noise.npy"
    np.random.default_rng(0).integers(1, 67, 4000).astype("<u2").tofile(noise)
    sources = {"data.paths": None, "data.sources.orderly": shards, "data.sources.noise": noise}
    weights = {"data.weights": "{orderly: 4, noise: 1}", "data.held_out.windows": 8}
    run(shards, tmp_path / "run", sources | weights | {"train.steps": 30, "optim.lr": 0.02}, ranks=3)
    row = rows(tmp_path / "run")[-1]
    assert (row["tokens/orderly"], row["tokens/noise"]) == (120 * 18, 30 * 18)
    assert row["val/ntp/orderly"] < row["val/ntp/noise"] - 0.5
    assert row["val/ntp"] == pytest.approx((row["val/ntp/orderly"] + row["val/ntp/noise"]) / 2)


def test_records_a_profile(shards, tmp_path):
    run(shards, tmp_path, {"log.profile_at": 2})
    events = json.loads(gzip.decompress((tmp_path / "profile" / "step-2.json.gz").read_bytes()))["traceEvents"]
    assert sum(event.get("name") == "_NearestCodesBackward" for event in events) == 3


def test_a_run_that_stays_non_finite_stops_with_its_weights_sound(shards, tmp_path):
    run(shards, tmp_path, {"train.steps": 40, "train.stop_at": 2})
    with pytest.raises(InputError, match="not finite in the last 20 steps"):
        run(
            shards,
            tmp_path,
            {"train.steps": 40, "loss.ncp": 1e38, "checkpoint.every": 10, "checkpoint.keep": 9},
        )
    torch.testing.assert_close(saved_state(tmp_path, 20), saved_state(tmp_path, 2), atol=0, rtol=0)
    assert rows(tmp_path)[-1]["grad_norm"] is None
    assert rows(tmp_path)[-1]["skipped_steps"] == 20


def test_an_id_beyond_the_vocabulary_met_late_names_the_file_and_keeps_the_steps(tmp_path):
    shards = write_shards(tmp_path / "shards", tokens=4_000_000)
    recipe = small_recipe(shards, tmp_path / "run")
    window = Corpus(recipe.data, 0, 67).window(3 * 5 + 4)
    ids = np.memmap(window.shard.path, "<u2", "r+")
    ids[window.start] = 900
    ids.flush()
    with pytest.raises(InputError, match=r"part-\d\.npy.*900|900.*part-\d\.npy"):
        on_ranks(2, workers.train_as_if_too_large_to_scan, recipe)
    assert saved_steps(tmp_path / "run") == [3]
