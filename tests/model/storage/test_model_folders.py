"""No export drops a setting, and a folder gives the weights that transformers would load from it."""

import json
import shutil
from dataclasses import dataclass, field, fields, replace

import pytest
import torch
from model_hub import start_hub
from models import PLAIN, SMALL, VARIANTS, lively_model, random_tokens
from runs import ncp
from safetensors.torch import load_file, save_file
from stored_models import OLMO3, family_model, text_model, write_model
from transformers import AutoModelForCausalLM

from ncp.errors import InputError
from ncp.model import ModelConfig, export_model, load_model
from ncp.model.config import Llama3RopeConfig, YarnConfig
from ncp.model.hf import NCPForCausalLM
from ncp.model.storage import modeling_ncp, ncp_pretrain
from ncp.model.storage.folder import format_for

CLOSE = {"atol": 2e-4, "rtol": 0}
YARN, LLAMA3 = YarnConfig(4.0, 32, beta_fast=2.0, beta_slow=0.01), Llama3RopeConfig(4.0, 32)
ARCHITECTURES = {
    "olmo3": OLMO3,
    "llama": {**PLAIN, "pre_norm": True, "qk_norm": "none", "window": None},
    "released": VARIANTS["released"],
}
#: For each field, a value that the architectures above lack, or at least one of them.
OTHER_VALUES = {
    **{"vocab_size": 59, "width": 36, "heads": 4, "ffn_width": 30, "decoder_layers": 4, "kv_heads": 1, "head_dim": 8},
    **{"encoder_layers": 2, "concept_layers": 1, "routes": "within", "merge": "softmax", "grafted": True},
    **{"chunk": 3, "segments": 2, "codes": 4, "window": 7, "full_attention_every": 3, "last_layer_full": True},
    **{"qk_norm": "per_head", "pre_norm": True, "qkv_bias": True, "tie_embeddings": True, "norm_eps": 0.1},
    **{"rope_base": 50.0, "yarn": YARN, "llama3_rope": LLAMA3, "mtp": True, "init_std": 0.1, "export_type": "olmo2"},
    **{"yarn.factor": 9.0, "yarn.original_length": 8, "yarn.beta_fast": 0.2, "yarn.beta_slow": 1.0},
    **{"yarn.attention_factor": 1.7, "yarn.concept_length": 64, "llama3_rope.factor": 9.0},
    **{"llama3_rope.original_length": 8, "llama3_rope.slow_turns": 0.1, "llama3_rope.fast_turns": 9.0},
}


def test_every_field_has_a_value_to_try():
    sections = {"": ModelConfig, "yarn.": YarnConfig, "llama3_rope.": Llama3RopeConfig}
    names = {prefix + each.name for prefix, section in sections.items() for each in fields(section)}
    assert names - {"parts"} == OTHER_VALUES.keys()  # test_own_parts.py exports those


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_field_survives_an_export(architecture, tmp_path):
    tokens = random_tokens(1, 21)
    for name, value in OTHER_VALUES.items():
        section, _, key = name.partition(".")
        changes = ARCHITECTURES[architecture] | {
            section: replace(OTHER_VALUES[section], **{key: value}) if key else value
        }
        if name in ("encoder_layers", "concept_layers"):
            changes |= {"encoder_layers": 2, "concept_layers": 1}
        model = lively_model(**changes)
        folder = write_model(tmp_path / name, model)
        model_type = json.loads((folder / "config.json").read_text())["model_type"]
        readers = {"ncp_pretrain": modeling_ncp.NCPForCausalLM, "ncp_olmo3": modeling_ncp.NCPOlmo3ForCausalLM}
        theirs, expected = readers.get(model_type, AutoModelForCausalLM).from_pretrained(folder), model(tokens).logits
        assert torch.allclose(theirs(tokens).logits, expected, **CLOSE), name
        assert torch.equal(load_model(folder)(tokens).logits, expected), name


@dataclass
class WithNewField(ModelConfig):
    logit_cap: float | None = None


@dataclass
class YarnWithNewField(YarnConfig):
    ramps: list[float] = field(default_factory=list)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_field_that_a_format_does_not_list_is_never_dropped(architecture):
    known = replace(SMALL, **ARCHITECTURES[architecture])
    unused = WithNewField(**{each.name: getattr(known, each.name) for each in fields(known)})
    assert format_for(unused, None) is format_for(known, None) is not ncp_pretrain
    for config in replace(unused, logit_cap=30.0), replace(known, yarn=YarnWithNewField(ramps=[0.5])):
        assert format_for(config, None) is ncp_pretrain
        assert "auto_map" not in ncp_pretrain.write_config(config, 64)  # the modelling file would ignore it too


def test_an_olmo3_export_states_its_rope_type_for_vllm(tmp_path):
    folder = write_model(tmp_path / "out", lively_model(**OLMO3))
    assert json.loads((folder / "config.json").read_text())["rope_scaling"] == {"rope_type": "default"}


def test_a_single_file_is_read_before_older_shards(tmp_path):
    model, tokens = family_model(tmp_path / "new", "Llama"), random_tokens(1, 9)
    model.lm_head.weight.data.neg_()
    model.save_pretrained(tmp_path / "both", max_shard_size="20KB")
    shutil.copytree(tmp_path / "new", tmp_path / "both", dirs_exist_ok=True)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "both")(tokens).logits
    assert not torch.allclose(model(tokens).logits, expected, **CLOSE)
    torch.testing.assert_close(load_model(tmp_path / "both")(tokens).logits, expected, **CLOSE)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("adapter_config.json", {"peft_type": "LORA"}, "peft adapter"),
        ("config.json", {"transformers_weights": "newer.safetensors"}, "transformers_weights"),
        ("config.json", {"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        ("config.json", {"num_hidden_layers": 10**9}, "at most"),
    ],
)
def test_a_folder_that_transformers_would_read_differently_is_refused(file, content, cause, tmp_path):
    family_model(tmp_path, "Llama")
    before = json.loads((tmp_path / file).read_text()) if (tmp_path / file).exists() else {}
    (tmp_path / file).write_text(json.dumps(before | content))
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path)


def test_a_tied_head_that_differs_in_its_last_row_is_refused(tmp_path):
    family_model(tmp_path, "Llama", vocab_size=1100, tie_word_embeddings=True)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1] += 1
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="tie_word_embeddings"):
        load_model(tmp_path)


def test_generation_settings_survive_exporting_loading_and_saving(tmp_path):
    source, settings = text_model(tmp_path / "source"), {"do_sample": True, "top_k": 7, "no_repeat_ngram_size": 3}
    (source / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": 0}))
    export_model(source, tmp_path / "out")
    NCPForCausalLM.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "saved")
    found = modeling_ncp.NCPForCausalLM.from_pretrained(tmp_path / "saved").generation_config
    assert {key: getattr(found, key) for key in settings} == settings


def test_weights_of_two_types_load_without_rounding(tmp_path):
    model = lively_model().bfloat16()
    model.decoder.norm.weight.data = model.decoder.norm.weight.float() + 1e-4
    folder = write_model(tmp_path / "out", model)
    assert modeling_ncp.NCPForCausalLM.from_pretrained(folder).decoder.norm.weight.equal(model.decoder.norm.weight)
    assert NCPForCausalLM.from_pretrained(folder).network.decoder.norm.weight.equal(model.decoder.norm.weight)


@pytest.mark.slow
def test_a_model_on_the_hub_is_read_by_the_same_rules(tmp_path):
    both, adapter = (tmp_path / "hub/owner" / name / "main" for name in ("both", "adapter"))
    family_model(tmp_path / "old", "Llama", initializer_range=0.5).save_pretrained(both, max_shard_size="20KB")
    newer, tokens = family_model(adapter, "Llama"), random_tokens(1, 9)
    shutil.copytree(adapter, both, dirs_exist_ok=True)
    (adapter / "adapter_config.json").write_text("{}")
    hub, environment = start_hub(tmp_path / "hub", tmp_path / "home")
    try:
        ncp("export", "owner/both", "--out", "out", env=environment, cwd=tmp_path)
        refused = ncp("export", "owner/adapter", "--out", "other", env=environment, cwd=tmp_path, check=False)
    finally:
        hub.shutdown()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits.equal(newer(tokens).logits)
    assert "peft adapter" in refused.stderr
    assert {name for name in hub.served if name.endswith(".safetensors")} == {"both/model.safetensors"}
