import json
import shutil

import pytest
import torch
from models import GOLDEN
from safetensors.torch import load_file, save_file

from ncp.errors import InputError
from ncp.model import Labels, load_model


@pytest.mark.parametrize("name", ["released", "per_head", "softmax"])
def test_matches_the_authors_code(name):
    expected = load_file(GOLDEN / name / "expected.safetensors")
    model, tokens = load_model(GOLDEN / name / "model"), expected["tokens"]
    output = model(tokens)
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(output.logits, expected["logits"], **close)
    torch.testing.assert_close(output.concepts.pooled, expected["concepts"], **close)
    torch.testing.assert_close(output.concepts.signals.forecast, expected["predicted"], **close)
    assert torch.equal(output.concepts.codes, expected["codes"])

    losses = model(tokens, Labels.of(tokens))
    batch, length = tokens.shape
    concepts = length // model.config.chunk
    torch.testing.assert_close(losses.head / (batch * (length - 1)), expected["ntp_loss"])
    torch.testing.assert_close(losses.sums["ncp"] / (batch * (concepts - 1)), expected["ncp_loss"])
    torch.testing.assert_close(losses.sums["vq"] / (batch * concepts), expected["vq_loss"])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDEN / "per_head" / "model", tmp_path / "model")


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop}))


def test_reads_prefixed_bf16_shards_with_an_index(folder):
    reference = load_model(folder).bfloat16().float()
    tensors = {f"model.{k}": v.bfloat16() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    torch.testing.assert_close(load_model(folder).state_dict(), reference.state_dict(), atol=0, rtol=0)


def test_qk_norm_mode_follows_from_the_weight_size(folder):
    edit_config(folder, drop=["qk_norm_mode"])
    assert load_model(folder).config.qk_norm == "per_head"
    edit_config(folder, drop=["qk_norm_weight_size"])
    with pytest.raises(InputError, match=r"_norm.weight .* has shape \[16\], not \[32\]"):
        load_model(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("conceptlm_chunk_merge_method", "last"),
        ("conceptlm_v22_vq_merge_mode", "hard_top1"),
        ("conceptlm_v21_dd_two_route_add_decoder_use_softmax", False),
        ("num_query_groups", 1),
        ("rotary_interleaved", True),
        ("window_size", [5, 2]),
        ("hidden_size", "32"),
        ("model_type", "gemma"),
    ],
)
def test_refuses_another_graph_by_name(folder, key, value):
    edit_config(folder, **{key: value})
    with pytest.raises(InputError, match=key):
        load_model(folder)


def test_refuses_missing_and_extra_tensors_by_name(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({**tensors, "stray.weight": torch.zeros(1)}, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"stray\.weight"):
        load_model(folder)
    save_file({k: v for k, v in tensors.items() if k != "fusion_norm_alpha"}, folder / "model.safetensors")
    with pytest.raises(InputError, match="lacks the tensors fusion_norm_alpha"):
        load_model(folder)
