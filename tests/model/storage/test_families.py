"""Llama, Qwen and OLMo, against transformers."""

import json

import pytest
import torch
import transformers
from models import random_tokens
from runs import assert_same_run, rows, run, small_recipe
from safetensors.torch import load_file, save_file
from stored_models import family_model
from transformers import AutoModelForCausalLM

from ncp.data.shards.corpus import Corpus
from ncp.errors import InputError
from ncp.model import export_model, generate, load_drafter, load_model, speculate
from ncp.model.cost import parameter_count

CLOSE = {"atol": 1e-4, "rtol": 0}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
CASES = {
    "llama2": ("Llama", {"num_key_value_heads": 4}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen2_yarn": ("Qwen2", {"rope_parameters": YARN}),
    "qwen3": ("Qwen3", {"head_dim": 12, "tie_word_embeddings": True}),
    "qwen3_windows": ("Qwen3", {"head_dim": 4, **WINDOWS}),
    "olmo2": ("Olmo2", {}),
    "olmo3": ("Olmo3", {"sliding_window": 6, "tie_word_embeddings": True}),
}
SHORT = {"train.steps": 3, "log.validate_every": None, "log.attention_every": 3}


def rewrite(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(("family", "options"), CASES.values(), ids=list(CASES))
def test_a_model_computes_what_transformers_does_and_goes_back_as_it_came(family, options, tmp_path):
    theirs, tokens = family_model(tmp_path / "in", family, **options), random_tokens(2, 41)
    ours = load_model(tmp_path / "in")
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, **CLOSE)
    assert parameter_count(ours.config) == theirs.num_parameters()
    prompts = [tokens[0, :9].tolist(), tokens[1, :2].tolist()]
    greedy = [theirs.generate(torch.tensor([each]), max_new_tokens=9)[0, -9:].tolist() for each in prompts]
    assert generate(ours, prompts, 9) == greedy

    export_model(tmp_path / "in", tmp_path / "out")
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(back) is type(theirs)
    assert back(tokens).logits.equal(theirs(tokens).logits)
    assert load_model(tmp_path / "out").config.windows("decoder") == ours.config.windows("decoder")


def test_what_older_folders_hold_besides_is_accepted(tmp_path):
    theirs, tokens = family_model(tmp_path, "Llama", **CASES["llama3"][1]), random_tokens(1, 41)
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    rewrite(tmp_path, rope_parameters=None, rope_theta=100, rope_scaling=scaling, head_dim=None, pretraining_tp=1)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    for _ in "with both", "with the head alone":
        save_file(tensors, tmp_path / "model.safetensors")
        torch.testing.assert_close(load_model(tmp_path)(tokens).logits, theirs(tokens).logits, **CLOSE)
        tensors.pop("model.embed_tokens.weight", None)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("Llama", {"mlp_bias": True}, "mlp_bias"),
        ("Llama", {"attention_bias": True}, "attention_bias"),
        ("Llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type"),
        ("Llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Llama", {"num_key_value_heads": 3}, "kv_heads"),
        ("Qwen2", {**WINDOWS, "layer_types": None, "max_window_layers": 2}, "layer_types"),
        ("Qwen2", {**WINDOWS, "rope_parameters": YARN}, "rope_scaling"),
        ("Qwen2", {"model_type": "qwen2_moe"}, "model_type"),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(family, changes, named, tmp_path):
    family_model(tmp_path, family)
    rewrite(tmp_path, **changes)
    with pytest.raises(InputError, match=named):
        load_model(tmp_path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    family_model(folder, "Qwen2", tie_word_embeddings=True)
    return folder


def test_a_step_with_a_tied_embedding_is_that_of_transformers(base, shards, tmp_path):
    plain = {"optim.name": "adamw", "optim.clip": None, "optim.weight_decay": 0, "loss.z": 0, "optim.eps": 1e-3}
    changes = plain | {"train.init_from": base, "train.stop_at": 1, "optim.warmup_steps": 1}
    export_model(run(shards, tmp_path / "run", changes, ranks=2), tmp_path / "out")
    recipe, theirs = small_recipe(shards, tmp_path / "run", changes), AutoModelForCausalLM.from_pretrained(base)
    tokens = torch.from_numpy(next(Corpus(recipe.data, 0, theirs.config.vocab_size).batches(0, 5, 0, 1)).tokens)
    theirs(tokens, labels=tokens).loss.backward()
    torch.optim.Adam(theirs.parameters(), recipe.optim.lr, eps=1e-3).step()
    ours = transformers.Qwen2ForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)
    assert ours.config.max_position_embeddings == theirs.config.max_position_embeddings


def test_muon_sharding_recomputation_and_bf16_agree(base, shards, tmp_path):
    changes = SHORT | {"train.init_from": base, "train.micro_batch_size": 2}
    expected = rows(run(shards, tmp_path / "one", changes))[-1]
    found = rows(run(shards, tmp_path / "three", changes | {"train.recompute": "selective"}, ranks=3))[-1]
    for key in "val/ntp", "grad_norm":
        assert found[key] == pytest.approx(expected[key], rel=1e-4)
    narrow = changes | {"train.precision": "bf16"}
    sharded, whole = (run(shards, tmp_path / str(each), narrow | {"train.reshard": each}) for each in (True, False))
    assert_same_run(sharded, whole)
    assert rows(whole)[-1]["val/ntp"] == pytest.approx(expected["val/ntp"], rel=0.02)


def test_it_takes_lora_and_a_drafter(base, shards, tmp_path):
    lora = run(shards, tmp_path / "lora", SHORT | {"train.init_from": base, "adapt.method": "lora", "adapt.rank": 2})
    assert rows(lora)[-1]["change/val/ntp"] < 0
    export_model(lora, tmp_path / "out")
    tokens = random_tokens(1, 9)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged(tokens).logits, load_model(lora)(tokens).logits, **CLOSE)

    drafting = {"draft.layers": 1, "draft.block": 3, "draft.concept": False, "draft.mixer_group": 4}
    drafter = run(shards, tmp_path / "drafter", SHORT | drafting | {"train.init_from": base}, ranks=2)
    model, prompts = load_model(base), tokens.tolist()
    assert speculate(model, load_drafter(drafter, base), prompts, 12) == generate(model, prompts, 12)
