"""Steps of the real-size recipes. The null GPU shows what they ask of a device, and nothing of its speed."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from scenarios import seen_in, steps

from ncp.model import ModelConfig
from ncp.model.storage.export import write_folder

pytestmark = pytest.mark.cuda
GIB = 2**30
TWO_OF_16 = ["train.batch_size=32", "train.micro_batch_size=16"]


def sound_steps(name, overrides, world=1, card="h100", graphs=4, **options):
    seen = seen_in(steps, name, overrides, world, card, card=card, **options)
    print(seen)
    assert seen["step"]["syncs"] == seen["step"]["cudnn_plans"] == 0
    assert seen["graph_breaks"] == [] and 1 <= seen["graphs"] <= graphs
    assert seen["fits"] and seen["planned"] == pytest.approx(seen["peak"], rel=0.1)
    # NCCL had all its buffers before the memory was measured, and the allocator never ran short of the rest.
    assert seen["late_nccl_bytes"] == seen["retries"] == 0 and seen["reserved"] < seen["free"] - GIB / 2
    assert seen["growth"] < GIB / 100
    return seen


def filling_steps(*arguments, **options):
    """The layout is the one that `ncp plan` names, and little memory is reserved in vain."""
    seen = sound_steps(*arguments, **options)
    assert seen["layout"] == seen["planned_layout"] and seen["reserved"] < 1.1 * seen["peak"]
    assert seen["peak"] > 0.75 * seen["free"]
    return seen


@pytest.mark.parametrize(
    ("name", "overrides", "world", "most"),
    [
        ("ncp-190m", TWO_OF_16, 1, 3000),
        ("plain-190m", [*TWO_OF_16, "model.decoder_layers=12"], 1, 1500),
        ("ncp-190m", ["train.batch_size=256", "train.micro_batch_size=16"], 8, 3000),
    ],
)
def test_launches_at_190m(name, overrides, world, most):
    step = sound_steps(name, overrides, world)["step"]
    assert 1000 < step["launches"] <= most
    assert step["cudnn_launches"] > 0  # full attention on Hopper


def test_the_users_parts_are_compiled_and_add_no_wait():
    root, parts = Path(__file__).parents[2], []
    for name, file, class_name in [
        ("block", "tests/support/own_parts.py", "PreNormBlock"),
        ("pooling", "examples/attention_pooling.py", "AttentionPooling"),
        ("next_code", "examples/next_code_loss.py", "NextCodeLoss"),
    ]:
        parts += [f"model.parts.{name}.file={root / file}", f"model.parts.{name}.class_name={class_name}"]
    sound_steps("ncp-190m", [*TWO_OF_16, *parts], 2)


def test_the_papers_recipe_on_64_gpus():
    seen = filling_steps("ncp-8.9b", [], 64)
    assert seen["micro_batches"] == [8, 1] and seen["layout"] == [8, "token_blocks"]
    assert seen["variants"] <= 20


def test_the_long_context_recipe_on_64_gpus():
    """Every micro-batch has other documents."""
    seen = filling_steps("ncp-8.9b-long", ["train.batch_size=16"], 64)
    assert seen["micro_batches"] == [2, 1] and seen["nccl_bytes"] > 7 * GIB


def test_float8_under_selective_recomputation_repeats_no_more_matmuls_than_bf16():
    keys = [*TWO_OF_16, "train.recompute=selective", "data.mask_documents=true", "train.context_parallel=2"]
    wide, narrow = (sound_steps("plain-190m", [*keys, f"train.float8={each}"], 2)["step"] for each in (False, True))
    assert narrow["cublas_launches"] == wide["cublas_launches"] and narrow["launches"] > wide["launches"]


def test_selective_recomputation_fits_the_papers_recipe_to_40_gb_a100s():
    seen = filling_steps("ncp-8.9b", ["train.recompute=selective", "train.batch_size=128"], 64, "a100-40")
    assert seen["step"]["cudnn_launches"] == 0


def test_auto_leaves_room_for_nccl_on_a_node_of_40_gb_a100s():
    assert filling_steps("ncp-1b", ["train.batch_size=128"], 8, "a100-40")["nccl_bytes"] > 2.6 * GIB


def test_auto_leaves_room_for_other_processes_and_for_fixed_segments():
    fixed = {"PYTORCH_ALLOC_CONF": "expandable_segments:False"}
    seen = sound_steps("ncp-1b", ["train.batch_size=128"], 8, "a100-40", taken_gib=7, variables=fixed)
    assert seen["free"] < 30 * GIB and seen["micro_batches"][1] > 1


def test_auto_fills_a_24_gb_card():
    assert filling_steps("ncp-190m", [], card="rtx-4090")["layout"] == [1, False]


def test_auto_fills_an_h100_under_full_recomputation():
    seen = sound_steps("ncp-1b", ["train.recompute=full", "train.batch_size=128"])
    assert seen["micro_batches"][1] >= 32


def test_a_graft_onto_smollm2_135m_fills_a_24_gb_card(tmp_path):
    config = ModelConfig(49_152, 576, 9, 1536, 0, 0, 30, "none", qk_norm="none", window=None, kv_heads=3)
    zeros = SimpleNamespace(rows=lambda _, shape, *__: torch.zeros(shape, dtype=torch.bfloat16))
    write_folder(tmp_path, replace(config, pre_norm=True, tie_embeddings=True), zeros, 8192, {})
    seen = sound_steps("graft", [f"train.init_from={tmp_path}", "graft.frozen_steps=1"], card="rtx-4090", graphs=6)
    assert 14 * 2**30 < seen["peak"] < 21 * 2**30


def test_grouped_keys_and_a_tied_embedding_under_fsdp_and_recomputation():
    qwen = "kv_heads=2", "head_dim=128", "pre_norm=true", "qkv_bias=true", "tie_embeddings=true", "window=512"
    sound_steps("plain-190m", [*TWO_OF_16, "train.recompute=selective", *(f"model.{each}" for each in qwen)], 2)
