import json

import pytest
import torch
from models import GOLDEN, VARIANTS, lively_model, random_tokens
from safetensors.torch import load_file
from stored_models import OLMO3, text_model, write_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Olmo3Config, Olmo3ForCausalLM

import ncp.model.hf  # noqa: F401
from ncp.errors import InputError
from ncp.model import TextModel, generate, load_model
from ncp.model.config import YarnConfig

CLOSE = {"atol": 2e-4, "rtol": 0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "attention_factor": 1.3}
KINDS = {"ours": {}, "released": VARIANTS["released"], "olmo3": OLMO3}


def left_padded(rows):
    width = max(map(len, rows))
    tokens = torch.tensor([[7] * (width - len(row)) + row for row in rows])
    return tokens, torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])


@pytest.fixture
def wrapped(tmp_path):
    return AutoModelForCausalLM.from_pretrained(write_model(tmp_path / "model", lively_model()))


def test_a_released_folder_gives_the_authors_logits():
    expected = load_file(GOLDEN / "released" / "expected.safetensors")
    model = AutoModelForCausalLM.from_pretrained(GOLDEN / "released" / "model")
    output = model(expected["tokens"], labels=expected["tokens"])
    torch.testing.assert_close(output.logits, expected["logits"], **CLOSE)
    torch.testing.assert_close(output.loss, expected["ntp_loss"])
    output.loss.backward()
    assert model.get_input_embeddings().weight.grad.any()


@pytest.mark.parametrize("changes", KINDS.values(), ids=list(KINDS))
def test_generate_gives_our_tokens_whatever_the_padding(tmp_path, changes):
    ours = lively_model(**changes)
    model = AutoModelForCausalLM.from_pretrained(write_model(tmp_path / "model", ours))
    prompts = [random_tokens(1, length, seed=length)[0].tolist() for length in (1, 2, 7, 12)]
    tokens, mask = left_padded(prompts)
    for use_cache in True, False:
        written = model.generate(tokens, attention_mask=mask, max_new_tokens=9, use_cache=use_cache, pad_token_id=7)
        assert written[:, 12:].tolist() == generate(ours, prompts, 9)


def test_beams_and_drafts_reorder_and_roll_back_the_cache(wrapped):
    tokens, mask = left_padded([[3, 4, 5], [9, 8, 7, 6, 5, 4]])
    beams = [
        wrapped.generate(tokens, attention_mask=mask, num_beams=3, max_new_tokens=8, use_cache=each, pad_token_id=7)
        for each in (True, False)
    ]
    assert torch.equal(*beams)
    prompt = torch.tensor([[1, 2, 3, 4, 1, 2, 3, 4, 1, 2]])
    drafted = wrapped.generate(prompt, max_new_tokens=20, prompt_lookup_num_tokens=3)
    assert drafted[:, 10:].tolist() == generate(wrapped.network, prompt.tolist(), 20)


def test_the_concept_stack_runs_once_a_chunk(wrapped):
    calls = []
    wrapped.network.concepts.register_forward_hook(lambda *_: calls.append(1))
    wrapped.generate(random_tokens(1, 4), max_new_tokens=9)
    assert len(calls) == 3


def test_text_goes_through_the_exported_tokenizer(tmp_path):
    folder = text_model(tmp_path / "model", **VARIANTS["released"])
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer("The quick brown", return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=10)[0, prompt.input_ids.shape[1] :]
    assert [tokenizer.decode(written, skip_special_tokens=True)] == TextModel.load(folder).generate(
        ["The quick brown"], 10
    )
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id == 0


def test_saving_writes_an_export_that_keeps_its_type(wrapped, tmp_path):
    wrapped.bfloat16().save_pretrained(tmp_path / "saved")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", device_map="auto")
    torch.testing.assert_close(again.state_dict(), wrapped.state_dict(), atol=0, rtol=0)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype="float32").dtype == torch.float32
    with pytest.raises(InputError, match="already holds"):
        wrapped.save_pretrained(tmp_path / "saved")


def test_what_the_wrapper_lacks_is_refused(wrapped, tmp_path):
    with pytest.raises(InputError, match="output_hidden_states"):
        wrapped(random_tokens(1, 4), output_hidden_states=True)
    with pytest.raises(InputError, match="one device"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map={"a": "cpu", "b": "meta"})


@pytest.mark.parametrize(
    "changes", [{}, {"window": None}, {"yarn": YarnConfig(4.0, 8)}, {"last_layer_full": False}], ids=str
)
def test_transformers_computes_a_plain_export_by_itself(tmp_path, changes):
    ours, tokens = lively_model(**OLMO3, **changes), random_tokens(2, 29)
    theirs = Olmo3ForCausalLM.from_pretrained(write_model(tmp_path / "model", ours))
    torch.testing.assert_close(theirs(tokens).logits, ours(tokens).logits, **CLOSE)


@pytest.fixture
def olmo3(tmp_path):
    """As transformers saves one, in several files."""
    torch.manual_seed(0)
    base = {"rope_type": "default", "rope_theta": 100.0}
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 5, "num_attention_heads": 2}
    rope = {"full_attention": base | YARN, "sliding_attention": base}
    ids = {"vocab_size": 53, "pad_token_id": 1, "eos_token_id": 2}
    model = Olmo3ForCausalLM(Olmo3Config(**sizes, **ids, sliding_window=6, rope_parameters=rope, initializer_range=0.2))
    model.save_pretrained(tmp_path / "olmo3", max_shard_size="50KB")
    return model, tmp_path / "olmo3"


def rewrite(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"rope_parameters": {"rope_theta": 100.0, **YARN}},
        {"rope_parameters": None, "rope_theta": 100, "rope_scaling": YARN},
    ],
    ids=["by_layer", "flat", "transformers_4"],
)
def test_an_olmo3_folder_with_yarn_comes_in(olmo3, stored):
    (theirs, folder), tokens = olmo3, random_tokens(2, 29)
    rewrite(folder, **stored)
    torch.testing.assert_close(load_model(folder)(tokens).logits, theirs(tokens).logits, **CLOSE)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_type"),
        ({"rope_scaling": {"truncate": False}}, "truncate"),
        ({"layer_types": ["full_attention"] + ["sliding_attention"] * 4}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gemma"}, "model_type"),
    ],
)
def test_an_olmo3_option_that_we_lack_is_refused_by_name(olmo3, changes, named):
    rewrite(olmo3[1], **changes)
    with pytest.raises(InputError, match=named):
        load_model(olmo3[1])


def test_damaged_shards_are_named(olmo3):
    folder = olmo3[1]
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match=shard.name):
        load_model(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": ["model.bin"]}')
    with pytest.raises(InputError, match="weight_map"):
        load_model(folder)
