import json
import weakref
from dataclasses import replace

import pytest
import torch
from models import GOLDEN, VARIANTS, lively_model, random_tokens
from ncp_olmo_eval.vllm_plugin import ConceptLMBackendConfig
from ncp_olmo_eval.vllm_plugin import weights as audit
from runs import run
from safetensors.torch import load_file
from stored_models import OLMO3, command, text_model, write_model

from ncp.errors import InputError
from ncp.model import export_model, load_model
from ncp.model.config import YarnConfig
from ncp.model.storage import export
from ncp.model.storage.loading import context_length, open_model

RELEASED = VARIANTS["released"]
CASES = {
    **{name: (changes, "ncp_pretrain") for name, changes in VARIANTS.items()},
    "released": (RELEASED, "ncp_olmo3"),
    "released_per_head": ({"merge": "raw_logits"}, "ncp_olmo3"),
    "released_without_windows": ({**RELEASED, "window": None}, "ncp_olmo3"),
    "released_with_mtp": ({**RELEASED, "mtp": True}, "ncp_olmo3"),
    "released_one_segment": ({**RELEASED, "segments": 1}, "ncp_olmo3"),
    "raw_without_routes": ({**RELEASED, "routes": "within"}, "ncp_pretrain"),
    "raw_with_yarn": ({**RELEASED, "yarn": YarnConfig(4.0, 8)}, "ncp_pretrain"),
    "raw_last_layer_full": ({**RELEASED, "last_layer_full": True}, "ncp_pretrain"),
    "raw_one_encoder_layer": ({**RELEASED, "encoder_layers": 1}, "ncp_pretrain"),
    "olmo3": (OLMO3, "olmo3"),
    "olmo3_with_routes": ({**OLMO3, "routes": "within"}, "ncp_pretrain"),
}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_of(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


@pytest.mark.parametrize(("changes", "model_type"), CASES.values(), ids=list(CASES))
def test_each_graph_gets_a_format_that_computes_it(tmp_path, changes, model_type):
    model, tokens = lively_model(**changes), random_tokens(2, 23)
    folder = write_model(tmp_path / "out", model)
    config = config_of(folder)
    assert config["model_type"] == model_type
    assert not any("mtp" in name for name in tensors_of(folder))
    assert torch.equal(load_model(folder)(tokens).logits, model(tokens).logits)
    if model_type == "ncp_olmo3":
        ConceptLMBackendConfig.from_mapping(config)
        shapes = audit.read_safetensors_shapes(folder)
        assert audit.audit_stage3_weight_shapes(shapes, audit.Stage3WeightConfig.from_mapping(config)).ok
    else:
        with pytest.raises(ValueError, match="identity"):
            ConceptLMBackendConfig.from_mapping(config)


@pytest.mark.parametrize("name", ["released", "per_head"])
def test_a_released_model_comes_out_as_it_went_in(tmp_path, name):
    source = GOLDEN / name / "model"
    export_model(source, tmp_path / "out", shard_bytes=50_000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 3
    assert config_of(tmp_path / "out").items() >= config_of(source).items()
    torch.testing.assert_close(tensors_of(tmp_path / "out"), tensors_of(source), atol=0, rtol=0)


def test_precision_is_kept_unless_asked(tmp_path):
    source = text_model(tmp_path / "source")
    command("export", source, "--out", tmp_path / "half", "--precision", "bf16")
    command("export", tmp_path / "half", "--out", tmp_path / "again")
    rounded = {name: each.bfloat16() for name, each in tensors_of(source).items()}
    torch.testing.assert_close(tensors_of(tmp_path / "again"), rounded, atol=0, rtol=0)
    assert (config_of(tmp_path / "again")["dtype"], config_of(tmp_path / "again")["eos_token_id"]) == ("bfloat16", 0)
    assert (tmp_path / "again" / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()


def test_one_shard_is_in_memory_at_a_time(tmp_path):
    alive, most = weakref.WeakSet(), 0

    def tensors():
        nonlocal most
        for number in range(20):
            alive.add(tensor := torch.zeros(250))
            most = max(most, len(alive))
            yield str(number), tensor

    export._write_shards(tmp_path, tensors(), 3000)
    assert (most, len(tensors_of(tmp_path))) == (4, 20)


def test_a_run_is_exported_whole_or_not_at_all(shards, tmp_path):
    trained = run(shards, tmp_path / "run", {"train.steps": 3, "model.mtp": True})
    assert "no tokenizer" in command("export", trained, "--out", tmp_path / "out")
    tokens, exported = random_tokens(1, 11), open_model(tmp_path / "out")
    assert torch.equal(load_model(exported.path)(tokens).logits, load_model(trained)(tokens).logits)
    assert (exported.config, context_length(exported)) == (replace(open_model(trained).config, mtp=False), 18)

    with pytest.raises(InputError, match="overwrites nothing"):
        export_model(trained, tmp_path / "out")
    weights = next(trained.glob("checkpoints/*/weights-*"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x07")
    with pytest.raises(InputError, match="checksum"):
        export_model(trained, tmp_path / "second")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(export, "save_file", full_disk)
    with pytest.raises(InputError, match="No space"):
        export_model(GOLDEN / "released" / "model", tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"format_version": 2}, "upgrade"), ({"model": {"experts": 4}}, "experts"), ({"model": None}, "damaged")],
)
def test_our_format_refuses_what_it_does_not_know(tmp_path, changes, cause):
    folder = write_model(tmp_path / "out", lively_model())
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))
    with pytest.raises(InputError, match=cause):
        open_model(folder)
