"""The three methods of adaptation, through the real loop."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from models import lively_model
from runs import VOCAB, assert_same_run, rows, run, saved_state, small_recipe, write_shards
from stored_models import TEXT, small_tokenizer, text_model, write_model
from torch.utils.flop_counter import FlopCounterMode

from ncp.data.shards.corpus import Corpus
from ncp.errors import InputError
from ncp.launch.recipe import load_recipe
from ncp.model import Labels, ModelConfig, export_model, load_model
from ncp.model.block import Block
from ncp.model.storage.loading import context_length, open_model
from ncp.train.adapt_config import AdaptConfig
from ncp.train.loop import train
from ncp.train.tasks.adaptation_methods import adaptation_flops, build_adapted, lora_rank, vq_parameters
from ncp.train.trainer import Trainer

QUICK = {"train.steps": 3, "log.validate_every": None, "optim.lr": 0.02, "optim.warmup_steps": 0}


@pytest.fixture(scope="module")
def base(shards, tmp_path_factory):
    return run(shards, tmp_path_factory.mktemp("base"), QUICK)


@pytest.fixture(scope="module")
def domain(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("domain"), seed=5)


def settings(base, method, **more):
    return QUICK | {"train.init_from": base, "adapt.method": method, "adapt.rank": 3} | more


@pytest.fixture(scope="module")
def adapted(base, domain, tmp_path_factory):
    done = {}

    def by(method):
        if method not in done:
            done[method] = run(domain, tmp_path_factory.mktemp(method), settings(base, method))
        return done[method]

    return by


def held_out_loss(model, shards):
    data = small_recipe(shards, "unused").data
    tokens = torch.from_numpy(Corpus(data, 0, VOCAB).held_out(0, 1).tokens)
    with torch.no_grad():
        return F.cross_entropy(model(tokens).logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).item()


@pytest.mark.parametrize("method", ["vq", "lora", "full"])
def test_the_opened_run_and_its_export_are_the_model_that_was_trained(method, base, domain, shards, adapted, tmp_path):
    """For LoRA the row comes from peft's own layers, and the rest from our merge."""
    row, before, after = rows(adapted(method))[-1], load_model(base), load_model(adapted(method))
    for name, text in ("val", domain), ("general", shards):
        change = held_out_loss(after, text) - held_out_loss(before, text)
        assert abs(change) > 1e-4
        assert row[f"{name}/ntp"] == pytest.approx(held_out_loss(after, text), abs=2e-6)
        assert row[f"change/{name}/ntp"] == pytest.approx(change, abs=2e-6)
    export_model(adapted(method), tmp_path / "out")
    torch.testing.assert_close(load_model(tmp_path / "out").state_dict(), after.state_dict(), atol=0, rtol=0)

    changed = {name for name, each in after.named_parameters() if not each.equal(before.get_parameter(name))}
    matrices = {name for name, each in after.named_parameters() if ".blocks." in name and each.ndim == 2}
    learning = {name for name, each in after.named_parameters() if each.any()}  # a choice of one source stays at zero
    assert (
        changed
        == {
            "vq": {"concepts.codebooks", "concepts.heads.weight", "concepts.heads.bias"},
            "lora": matrices,
            "full": learning,
        }[method]
    )


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_resumed_run_is_the_unbroken_one(method, base, domain, adapted, tmp_path):
    run(domain, tmp_path, settings(base, method, **{"train.stop_at": 1}))
    with pytest.raises(InputError, match=r"adapt\.scale was 2\.0, is 1\.0"):
        run(domain, tmp_path, settings(base, method, **{"adapt.scale": 1}))
    with pytest.raises(InputError, match="has other weights"):
        run(domain, tmp_path, settings(adapted("vq"), method))
    assert_same_run(run(domain, tmp_path, settings(base, method)), adapted(method))


@pytest.mark.parametrize("method", ["vq", pytest.param("lora", marks=pytest.mark.cluster)])  # each rank imports peft
def test_ranks_micro_batches_and_recomputation_change_nothing(method, base, domain, adapted, tmp_path):
    changes = {"train.micro_batch_size": 2, "train.recompute": "selective"}
    run(domain, tmp_path, settings(base, method, **changes), ranks=2)
    torch.testing.assert_close(saved_state(tmp_path), saved_state(adapted(method)), atol=2e-4, rtol=1e-3)


def test_vq_takes_no_gradient_through_the_encoder_or_the_concept_stack(base, domain, tmp_path, monkeypatch):
    tracked, original = {}, Trainer.train_on

    def train_on(self, *arguments):
        for name, module in self.model.named_modules():
            if isinstance(module, Block):
                module.register_forward_hook(lambda _, __, out, name=name: tracked.update({name: out.requires_grad}))
        measured = original(self, *arguments)
        assert all(each.grad is None for each in self.model.parameters())  # a step clears only those that it applies
        return measured

    monkeypatch.setattr(Trainer, "train_on", train_on)
    unmeasured = {"train.steps": 1, "data.held_out.windows": 0, "adapt.general.windows": 0}
    run(domain, tmp_path, settings(base, "vq", **unmeasured))
    assert len(tracked) == 5
    assert tracked == {name: name.startswith("decoder.") for name in tracked}


def test_frozen_weights_held_in_bf16_give_the_gradient_of_a_whole_model_in_bf16(base, domain, tmp_path):
    changes = {"train.precision": "bf16", "train.steps": 1, "optim.clip": None, "data.held_out.windows": 0}
    vq, full = (saved_state(run(domain, tmp_path / each, settings(base, each, **changes))) for each in ("vq", "full"))
    torch.testing.assert_close(vq, {name: full[name] for name in vq}, atol=0, rtol=0)


def test_the_released_model_has_the_papers_count_and_a_lora_of_its_size():
    config, lora = load_recipe("ncp-8.9b").model, AdaptConfig("lora")
    assert vq_parameters(config) == 17_305_600
    counts = {rank: 40 * rank * (4 * 2 * 4096 + 3 * (4096 + 11008)) for rank in range(1, 20)}
    assert lora_rank(config, lora) == min(counts, key=lambda rank: abs(counts[rank] - 17_305_600)) == 6
    assert sum(each.numel() for each in build_adapted(config, lora).parameters() if each.requires_grad) == counts[6]


@pytest.mark.parametrize("method", ["vq", "lora"])
def test_flops_are_those_that_pytorch_counts(method):
    config, adapt = ModelConfig(512, 256, 2, 704, 6, 3, 6, segments=2, codes=32), AdaptConfig(method, rank=8)

    def counted(adapt):
        model, tokens = build_adapted(config, adapt), torch.zeros(2, 16, dtype=torch.int64, device="meta")
        with FlopCounterMode(display=False) as counter:
            losses = model(tokens, Labels.of(tokens))
            (losses.head + losses.sums["ncp"] + losses.sums["vq"]).backward()
        return counter.get_total_flops() / tokens.numel()

    assert adaptation_flops(config, adapt, 16) == pytest.approx(counted(adapt), rel=0.03)


def test_general_text_can_be_named_and_its_absence_is_said(base, domain, shards, tmp_path, capsys):
    export_model(base, tmp_path / "model")
    one = {"train.steps": 1}
    assert "general/ntp" not in rows(run(domain, tmp_path / "none", settings(tmp_path / "model", "vq", **one)))[-1]
    assert "Forgetting will not be measured: the base is not a run" in capsys.readouterr().out
    named = settings(tmp_path / "model", "vq", **one, **{"adapt.general.paths": shards, "adapt.general.windows": 4})
    assert "change/general/ntp" in rows(run(domain, tmp_path / "named", named))[-1]
    row = rows(run(domain, tmp_path / "named", named | {"train.steps": 2, "adapt.general.windows": 6}))[-1]
    assert {"general/ntp", "change/val/ntp"} <= row.keys() and "change/general/ntp" not in row
    assert "is not the one that the base was measured on" in capsys.readouterr().out


def test_a_plain_model_has_no_codebooks_to_train_and_a_default_rank_of_8(domain, tmp_path):
    plain = write_model(tmp_path / "plain", lively_model(vocab_size=VOCAB, encoder_layers=0, concept_layers=0))
    with pytest.raises(InputError, match="needs a model with concepts"):
        run(domain, tmp_path / "vq", settings(plain, "vq"))
    state = saved_state(run(domain, tmp_path / "lora", settings(plain, "lora", **{"adapt.rank": None})))
    assert {len(tensor) for name, tensor in state.items() if "lora_A" in name} == {8}


def test_a_step_on_pairs_has_the_losses_of_each_pair_alone(tmp_path):
    pairs = [(TEXT[start : start + 3 * start], TEXT[40 : 43 + 5 * start]) for start in range(1, 8)]
    file = tmp_path / "pairs.jsonl"
    file.write_text("".join(json.dumps({"prompt": a, "response": b}) + "\n" for a, b in pairs))
    folder = text_model(tmp_path / "model", context=200)
    changes = ["data.seq_len=96", "data.held_out.windows=0", "train.batch_size=7", "train.micro_batch_size=2"]
    changes += [f"data.pairs.own.paths={file}", f"train.init_from={folder}", f"run.dir={tmp_path / 'run'}"]
    recipe = load_recipe("tiny", [*changes, "adapt.method=vq", "train.steps=2"])
    train(replace(recipe, train=replace(recipe.train, stop_at=1)))

    model, ntp, ncp, vq, tokens = load_model(folder), [], [], [], 0
    for texts in pairs:
        prompt, response = (small_tokenizer().encode(each) for each in texts)
        ids = torch.tensor([*prompt, *response, 0])
        logits, concepts = model(ids[None])
        ntp += F.cross_entropy(logits[0, len(prompt) - 1 : -1], ids[len(prompt) :], reduction="none").tolist()
        ncp += (concepts.signals.forecast[0, :-1] - concepts.pooled[0, 1:]).square().mean(1).tolist()
        vq += (concepts.distances[0].sum(1) / model.config.width).tolist()
        tokens += len(ids)
    row = rows(tmp_path / "run")[0]
    for name, values in ("ntp", ntp), ("ncp", ncp), ("vq", vq):
        assert row[f"loss/{name}"] == pytest.approx(sum(values) / len(values), rel=1e-5)
    assert row["tokens"] == tokens
    assert row["tokens_per_s"] == pytest.approx(tokens / row["seconds"])
    assert context_length(open_model(tmp_path / "run")) == 200

    original = file.read_text()
    file.write_text(original.replace("Se", "So", 1).replace("quick", "quack", 1))
    with pytest.raises(InputError, match=r"data\.pairs\.own changed"):
        train(recipe)
    file.write_text(original)
    train(recipe)
    assert rows(tmp_path / "run")[-1]["tokens"] == 2 * tokens


def test_a_resume_keeps_the_text_that_forgetting_is_measured_on(base, domain, tmp_path):
    general = {"adapt.general.paths": write_shards(tmp_path / "general", seed=9), "train.stop_at": 1}
    run(domain, tmp_path / "run", settings(base, "vq", **general))
    with pytest.raises(InputError, match=r"forgetting is measured on: adapt\.general\.paths"):
        run(domain, tmp_path / "run", settings(base, "vq"))
