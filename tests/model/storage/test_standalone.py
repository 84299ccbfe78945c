"""The modelling file of an export, against the fast model."""

import json
import os
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from models import PLAIN, SMALL, VARIANTS, lively_model, random_tokens
from runs import rows, run
from stored_models import TEXT, VOCAB, small_tokenizer, text_model, write_model
from transformers import AutoTokenizer, GenerationConfig, Qwen2Tokenizer

from ncp.model import Labels, export_model, generate, load_model
from ncp.model.config import Llama3RopeConfig, YarnConfig
from ncp.model.cost import parameter_count
from ncp.model.storage import ncp_pretrain
from ncp.model.storage.modeling_ncp import NCPConfig, NCPForCausalLM

CASES = {name: changes for name, changes in VARIANTS.items() if name != "mtp"} | {
    "yarn": {"yarn": YarnConfig(4.0, 64), "rope_base": 10.0},
    "yarn_with_concept_length": {"yarn": YarnConfig(4.0, 64, concept_length=64), "rope_base": 10.0},
    "llama3_rope": {"llama3_rope": Llama3RopeConfig(4.0, 16), "rope_base": 100.0},
    "grafted_routes": {**PLAIN, "routes": "within", "grafted": True},
    "grafted_concepts": {"routes": "none", "grafted": True, "last_layer_full": True},
}
#: Uses an export as a stranger would. Importing our package is an error there.
SCRIPT = """
import json, sys
sys.modules["ncp"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).save_pretrained(folder + "-saved")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(["The quick brown fox", "S"], return_tensors="pt", padding=True)
    for each in folder, folder + "-saved":
        model = AutoModelForCausalLM.from_pretrained(each, trust_remote_code=True)
        written = model.generate(**batch, max_new_tokens=7, eos_token_id=None)[:, -7:]
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(batch.input_ids, batch.attention_mask)]
        print(json.dumps([each, prompts, written.tolist()]))
"""


def pair(**changes):
    fast = lively_model(torch.float64, **changes)
    reference = NCPForCausalLM(NCPConfig(**ncp_pretrain.write_config(fast.config, 64))).double().eval()
    reference.load_state_dict(fast.state_dict())
    return fast, reference


def left_padded(prompts):
    real = torch.tensor([[0] * (12 - len(each)) + [1] * len(each) for each in prompts])
    return torch.tensor([[7] * (12 - len(each)) + each for each in prompts]), real


@pytest.mark.parametrize("changes", CASES.values(), ids=list(CASES))
def test_logits_losses_and_gradients_are_the_fast_models(changes):
    (fast, reference), tokens = pair(**changes), random_tokens(2, 23)
    output, losses = reference(tokens, labels=tokens), fast(tokens, Labels.of(tokens))
    torch.testing.assert_close(output.logits, fast(tokens).logits)
    ours, theirs = losses.head / (2 * 22), output.loss
    if fast.config.has_concepts:
        concepts = 23 // fast.config.chunk
        ours = ours + losses.sums["ncp"] / (2 * (concepts - 1)) + losses.sums["vq"] / (2 * concepts)
        theirs = theirs + output.ncp_loss + output.vq_loss
    assert theirs.item() == pytest.approx(ours.item(), rel=1e-5)
    (ours + theirs).backward()
    grads = [{name: each.grad for name, each in model.named_parameters()} for model in (fast, reference)]
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["default", "grafted", "no_routes", "plain_with_routes"])
def test_generation_with_a_cache_and_any_padding(name):
    fast, reference = pair(**CASES[name])
    prompts = [random_tokens(1, length, seed=length)[0].tolist() for length in (1, 2, 7, 12)]
    tokens, real = left_padded(prompts)
    written = reference.generate(tokens, attention_mask=real, max_new_tokens=11)
    assert written[:, 12:].tolist() == generate(fast, prompts, 11)
    beams = [
        reference.generate(tokens, attention_mask=real, num_beams=3, max_new_tokens=6, use_cache=each)
        for each in (True, False)
    ]
    assert torch.equal(*beams)
    prompt = torch.tensor([[1, 2, 3, 4, 1, 2, 3, 4, 1, 2]])
    drafted = reference.generate(prompt, max_new_tokens=20, prompt_lookup_num_tokens=3)
    assert drafted[:, 10:].tolist() == generate(fast, prompt.tolist(), 20)

    scattered = torch.rand(4, 12, generator=torch.manual_seed(0)) < 0.7
    for row, logits, kept in zip(tokens, reference(tokens, scattered).logits, scattered, strict=True):
        torch.testing.assert_close(logits[kept], fast(row[kept][None]).logits[0])


def test_a_cache_goes_by_either_name_and_can_be_copied():
    (fast, reference), tokens = pair(), random_tokens(1, 14)
    with torch.no_grad():
        cache = reference(tokens[:, :11], use_cache=True).cache
    for name in "cache", "past_key_values":
        logits = reference(tokens[:, 11:], **{name: deepcopy(cache)}).logits
        torch.testing.assert_close(logits, fast(tokens).logits[:, 11:])


def test_it_can_be_fine_tuned_on_short_rows_with_new_tokens():
    reference, tokens = pair()[1], torch.tensor([[1, 59, 2]])
    reference.resize_token_embeddings(60, mean_resizing=False)
    output = reference(tokens, labels=tokens)
    assert output.logits.shape[-1] == reference.config.model["vocab_size"] == 60
    assert output.ncp_loss == output.vq_loss == 0 < output.loss


def test_no_export_has_a_type_under_which_its_tokenizer_is_misread(tmp_path):
    model = lively_model(**PLAIN, vocab_size=VOCAB, pre_norm=True, qk_norm="none", qkv_bias=True, window=None)
    source = write_model(tmp_path / "source", model, with_tokenizer=True)
    (source / "generation_config.json").write_text('{"eos_token_id": 0, "do_sample": true, "top_k": 20}')
    export_model(source, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=False)(
        TEXT
    ).input_ids == small_tokenizer().encode(TEXT)
    assert GenerationConfig.from_pretrained(tmp_path / "out").top_k == 20
    qwens = Qwen2Tokenizer().backend_tokenizer.to_str()
    assert replace(small_tokenizer(), definition=qwens).splits_as_qwen


def test_hidden_states_and_the_concept_stack_once_a_chunk():
    (fast, reference), tokens, calls = pair(), random_tokens(1, 4), []
    hidden = reference(tokens, output_hidden_states=True).hidden_states
    assert len(hidden) == 1 + SMALL.encoder_layers + SMALL.decoder_layers
    torch.testing.assert_close((hidden[0], hidden[-1]), (fast.embed(tokens), fast.hidden(fast.embed(tokens))[0]))
    reference.concepts.register_forward_hook(lambda *_: calls.append(1))
    reference.generate(tokens, max_new_tokens=9)
    assert len(calls) == 3


@pytest.mark.parametrize("older", [None, pytest.param("4.57.6", marks=pytest.mark.install)])
def test_exports_load_where_our_package_is_not(older, tmp_path):
    if older:
        packages = f"transformers=={older}", "huggingface_hub<1", "tokenizers==0.22.1"
        install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "older"]
        subprocess.run([*install, *packages], check=True)
    folders = [text_model(tmp_path / name, **VARIANTS[name]) for name in ("default", "released", "qwen_blocks")]
    environment = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = str(tmp_path / "older")
    command = [sys.executable, "-c", SCRIPT, *folders]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, input="")
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert len(lines) == 6
    for folder, prompts, written in map(json.loads, lines):
        assert written == generate(load_model(folder), prompts, 7)


@pytest.mark.parametrize(
    ("block", "model_type"),
    [({"qk_norm": "none"}, "llama"), ({"qk_norm": "none", "qkv_bias": True}, "qwen2"), ({}, "qwen3")],
)
def test_a_plain_model_from_scratch_gets_the_type_that_fits_it(block, model_type, tmp_path):
    folder = write_model(tmp_path / "model", lively_model(**PLAIN, **block, pre_norm=True, window=None))
    assert json.loads((folder / "config.json").read_text())["model_type"] == model_type
    assert not list(folder.glob("*.py"))


def test_the_card_is_made_from_the_run_and_names_no_path(shards, tmp_path):
    trained = run(shards, tmp_path / "run", {"train.steps": 3, "model.mtp": True, "run.name": "<b>mine"})
    export_model(trained, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert f"{rows(trained)[-1]['val/ntp']:.4f}" in card and "3 of 3, on 270 tokens" in card
    assert f"{parameter_count(replace(load_model(trained).config, mtp=False)):,}" in card
    assert str(tmp_path.parent) not in card and "<b>" not in card
