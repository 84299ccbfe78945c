"""What adaptation derives from its base and its pairs, and whether the result survives an export."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from runs import assert_same_run, on_ranks, rows, saved_state
from stored_models import VOCAB, family_model, small_tokenizer
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from ncp.launch.cli import app
from ncp.launch.recipe import load_recipe, resolved_yaml
from ncp.model import ModelConfig, export_model, load_model
from ncp.train.loop import train
from ncp.train.tasks import adaptation_methods
from ncp.train.tasks.adaptation_methods import default_rates

STOP, RESERVED = small_tokenizer().eos_id, [small_tokenizer().eos_id, *range(VOCAB, VOCAB + 4)]


def write_base(folder, tied=False, dtype=torch.float32):
    """Write a base whose stop token has the same row of the head as four tokens that were never trained."""
    model = family_model(folder, "Llama", vocab_size=VOCAB + 4, num_hidden_layers=1, tie_word_embeddings=tied)
    model.lm_head.weight.data[RESERVED] = model.lm_head.weight.data[STOP].clone()
    model.to(dtype).save_pretrained(folder)
    small_tokenizer().save(folder)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair(number)) + "\n" for number in range(40)))
    return folder


def pair(number):
    return {"prompt": f"{number}:", "response": " fox"}


def lora(base, run_dir, *changes):
    places = f"train.init_from={base}", f"data.pairs.own.paths={base}/pairs.jsonl", f"run.dir={run_dir}"
    settings = "adapt.method=lora", "adapt.rank=4", "data.seq_len=12", "train.steps=2", "optim.warmup_steps=0"
    return load_recipe("adapt-small", [*places, *settings, "log.every=1", *changes])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize("tied", [False, True])
def test_lora_learns_a_stop_token_that_the_base_never_trained(tied, tmp_path):
    base = write_base(tmp_path / "base", tied)
    train(lora(base, tmp_path / "run", "train.steps=40", "data.pairs.own.held_out=" + str(held_out(tmp_path))))
    export_model(tmp_path / "run", tmp_path / "out")
    served, original = (AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "out", base))
    prompt, response = (small_tokenizer().encode(text) for text in pair(77).values())
    ids = torch.tensor([*prompt, *response, STOP])
    logits = served(ids[None]).logits[0, len(prompt) - 1 : -1]
    assert logits[-1].softmax(-1)[STOP] > 0.9
    assert rows(tmp_path / "run")[-1]["val/ntp"] == pytest.approx(
        F.cross_entropy(logits, ids[len(prompt) :]).item(), abs=1e-5
    )
    assert (served.lm_head.weight != original.lm_head.weight).any(1).nonzero().flatten().tolist() == [STOP]


def test_lora_on_shards_learns_an_eos_that_the_base_never_trained(base, tmp_path):
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": f"{n}: fox"}) + "\n" for n in range(200)))
    words = ["tokenize", tmp_path / "text.jsonl", "--tokenizer", base, "--out", tmp_path / "shards"]
    assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0
    places = f"train.init_from={base}", f"data.paths={tmp_path}/shards", f"run.dir={tmp_path}/run"
    settings = "adapt.method=lora", "data.seq_len=12", "data.held_out.windows=0", "train.steps=40"
    train(load_recipe("adapt-small", [*places, *settings]))
    logits = load_model(tmp_path / "run")(torch.tensor([small_tokenizer().encode("77: fox")])).logits
    assert logits[0, -1].softmax(-1)[STOP] > 0.9


def held_out(folder):
    (folder / "held-out.jsonl").write_text(json.dumps(pair(77)) + "\n")
    return folder / "held-out.jsonl"


@pytest.mark.cluster  # each rank imports peft
@pytest.mark.parametrize("tied", [False, True])
def test_trained_token_rows_are_the_same_on_two_ranks(tied, tmp_path):
    base, changes = write_base(tmp_path / "base", tied), ["adapt.tokens=[5,291]", "optim.eps=1e-3"]
    train(lora(base, tmp_path / "one", *changes))
    on_ranks(2, train, lora(base, tmp_path / "two", *changes))
    torch.testing.assert_close(saved_state(tmp_path / "two"), saved_state(tmp_path / "one"), atol=2e-4, rtol=1e-3)


def test_a_small_update_of_a_bf16_base_survives_a_default_load(tmp_path):
    base = write_base(tmp_path / "base", dtype=torch.bfloat16)
    train(lora(base, tmp_path / "run", "adapt.targets=[query]", "optim.lr=1e-5"))
    export_model(tmp_path / "run", tmp_path / "out")
    served = AutoModelForCausalLM.from_pretrained(tmp_path / "out").model.layers[0].self_attn.q_proj.weight
    trained, original = (
        load_model(each).decoder.stack.blocks[0].attention.query.weight for each in (tmp_path / "run", base)
    )
    assert served.equal(trained) and (served != original).float().mean() > 0.9


def test_the_default_rates_fall_from_the_tuned_ones_to_those_of_the_largest_recipe():
    assert default_rates(ModelConfig(512, 32, 2, 64, 1, 1, 1)) == {"vq": 3e-2, "lora": 3e-2, "full": 3e-3}
    smollm = ModelConfig(49152, 576, 9, 1536, 0, 0, 30, "none", kv_heads=3, tie_embeddings=True)
    assert default_rates(smollm) == {"vq": 3e-4, "lora": 3e-4, "full": 3e-5}
    largest = load_recipe("adapt-8.9b-maths")
    assert default_rates(replace(largest.model, vocab_size=100_278)) == largest.adapt.method_lr


@pytest.mark.parametrize(
    ("changes", "rate"), [([], 2e-4), (["optim.lr=3e-2"], 3e-2), (["adapt.method_lr.lora=3e-2"], 3e-2)], ids=str
)
def test_only_the_default_rate_follows_the_base_even_in_a_written_recipe(changes, rate, base, tmp_path, monkeypatch):
    monkeypatch.setattr(adaptation_methods, "TUNED_PARAMETERS", 1)  # every base is now a large one
    recipe = lora(base, tmp_path / "run", "train.steps=1", "optim.final_lr_fraction=1", *changes)
    (tmp_path / "job.yaml").write_text(resolved_yaml(recipe))
    train(load_recipe(tmp_path / "job.yaml"))
    assert rows(tmp_path / "run")[0]["lr"] == pytest.approx(rate)


def test_a_resumed_run_keeps_its_rate_and_its_tokens(base, tmp_path, monkeypatch):
    train(lora(base, tmp_path / "unbroken"))
    train(lora(base, tmp_path / "run", "train.stop_at=1"))
    monkeypatch.setattr(adaptation_methods, "TUNED_PARAMETERS", 1)
    train(lora(base, tmp_path / "run"))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_stacked_adapters_open_after_an_ancestor_is_deleted_and_its_path_is_reused(base, tmp_path):
    def adapt(parent, name):
        train(lora(base, tmp_path / name, "train.steps=1", "data.held_out.windows=0", f"train.init_from={parent}"))
        return tmp_path / name

    own_base = shutil.copytree(base, tmp_path / "base")
    second = adapt(adapt(own_base, "first"), "second")
    expected = load_model(second).state_dict()
    shutil.rmtree(own_base)
    shutil.rmtree(tmp_path / "first")
    adapt(second, "first")
    export_model(second, tmp_path / "out")
    torch.testing.assert_close(load_model(tmp_path / "out").state_dict(), expected, atol=0, rtol=0)
