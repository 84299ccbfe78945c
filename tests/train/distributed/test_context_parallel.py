"""Ranks that share rows against one rank that has them whole."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import workers
from documents import EOS, MASKED, write_documents
from models import PLAIN, QWEN, lively_model, random_tokens
from runs import on_ranks, rows, run, saved_state, small_recipe
from stored_models import command

from ncp.analysis.planning.plan import make_plan
from ncp.data.dataset import Batch
from ncp.data.packing import pack_windows
from ncp.errors import InputError
from ncp.model.config import PartConfig, YarnConfig
from ncp.model.user_code import load_parts
from ncp.train.config import LossConfig, TrainConfig
from ncp.train.micro_batches import split
from ncp.train.objective import LanguageModelling

ROOT, WEIGHTS = Path(__file__).parents[3], LossConfig(ncp=0.7, vq=1.3, z=0.01)
ADDED = {
    "next_code": PartConfig(str(ROOT / "examples/next_code_loss.py"), "NextCodeLoss"),
    "energy": PartConfig(str(ROOT / "tests/support/own_parts.py"), "Energy"),
}


@pytest.mark.parametrize(
    ("world", "settings", "changes", "masks"),
    [
        (2, {}, {"mtp": True, "parts": ADDED}, False),
        (2, {"recompute": "full"}, {**PLAIN, **QWEN}, True),
        pytest.param(2, {"recompute": "selective", "compile": True}, {}, True, marks=pytest.mark.slow),
        pytest.param(2, {"compile": True}, QWEN, False, marks=pytest.mark.slow),
        (3, {"context_parallel": 3}, {"heads": 6, "kv_heads": 2, "chunk": 3, "grafted": True}, False),
        (4, {"shard_size": 2, "recompute": "selective"}, {"mtp": True, "yarn": YarnConfig(4.0, 8)}, True),
        (4, {"context_parallel": 4, "shard_size": 2, "reshard": False}, {**QWEN, "tie_embeddings": True}, True),
    ],
)
def test_losses_and_gradients_are_one_ranks(world, settings, changes, masks):
    load_parts(replace(lively_model().config, parts=changes.get("parts", {})))
    model, windows = lively_model(**changes), random_tokens(5, 61).clamp(min=1).numpy()
    windows[np.random.default_rng(0).random(windows.shape) < 0.05] = EOS
    tokens, real = pack_windows(windows, EOS, model.config.chunk) if masks else (windows, None)
    batch, objective = Batch(tokens, np.zeros(5, np.int64), real=real), LanguageModelling(model.config, WEIGHTS)
    config = TrainConfig(**{"context_parallel": 2, "batch_size": 5, "micro_batch_size": 2} | settings)
    found = on_ranks(world, workers.gradients_of_batch, model.config, model.state_dict(), WEIGHTS, batch, config)

    whole = split(batch, 1, 5, objective)
    measured = objective(model, whole.micro_batches[0], whole.counts)
    measured.loss.backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    for each in found:
        torch.testing.assert_close(each, (measured.terms, grads), atol=2e-5, rtol=1e-4)


def test_a_run_resumes_at_any_degree_with_the_same_metrics_and_probes(tmp_path):
    sources = {f"data.sources.{name}": write_documents(tmp_path / name, seed=seed) for seed, name in enumerate("ab")}
    keys = MASKED | sources | {"data.paths": "[]", "log.every": 1, "log.validate_every": 2, "log.probe_every": 2}
    keys |= {"optim.eps": 1e-4, "optim.name": "adamw", "log.attention_every": 2, "train.batch_size": 3}
    alone = rows(run(None, tmp_path / "alone", keys))
    for stop, world, degree in (2, 2, 2), (4, 4, 2), (None, None, 1):
        run(None, tmp_path / "shared", keys | {"train.stop_at": stop, "train.context_parallel": degree}, world)
    assert any(key.startswith("probe/") for key in alone[1]) and any(key.startswith("attention/") for key in alone[1])
    for ours, theirs in zip(rows(tmp_path / "shared"), alone, strict=True):
        # The attention's figures are of each data rank's first row, and step 4 has two of those.
        skipped = ("tokens_per_s", "mfu", "seconds", *["attention/"] * (ours["step"] == 4))
        ours, theirs = ({k: v for k, v in each.items() if not k.startswith(skipped)} for each in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=2e-4, abs=1e-6)
    torch.testing.assert_close(saved_state(tmp_path / "shared"), saved_state(tmp_path / "alone"), atol=1e-5, rtol=1e-3)


def test_an_impossible_degree_is_refused_with_those_that_work(shards, tmp_path):
    with pytest.raises(InputError, match=r"number of ranks \(1\).* Here it can be 1$"):
        run(shards, tmp_path, {"train.context_parallel": 2})
    assert not (tmp_path / "recipe.yaml").exists()
    with pytest.raises(InputError, match=r"model\.heads \(2\)\. Here it can be 1 or 2$"):
        make_plan(small_recipe(shards, tmp_path, {"train.context_parallel": 4}), 8, "h100", 0.4)
    for name, source in ("sweep", "ladder-laptop"), ("submit", "ncp-laptop"):
        with pytest.raises(InputError, match=r"model\.heads \(2\)"):
            command(name, source, "model.vocab_size=67", "train.context_parallel=4", "launch.nproc=4", "--dry-run")
    with pytest.raises(InputError, match=r"number of ranks \(12\)$"):
        command("submit", "ncp-8.9b-long", "launch.nodes=3", "launch.gpus=4", "--dry-run")


def test_a_block_that_mixes_positions_by_itself_is_refused(shards, tmp_path):
    block = {
        "model.parts.block.file": ROOT / "tests/support/own_parts.py",
        "model.parts.block.class_name": "Convolving",
    }
    with pytest.raises(InputError, match=r"train\.context_parallel would change .* Convolving may mix"):
        run(shards, tmp_path, block | {"train.context_parallel": 2}, 2)
