"""Routes and concepts, grafted onto plain models."""

import json
from pathlib import Path

import pytest
import torch
from models import PLAIN, lively_model, random_tokens
from runs import VOCAB, assert_same_run, rows, run, saved_state, small_recipe
from stored_models import command, family_model, write_model

from ncp.errors import InputError
from ncp.launch import load_recipe
from ncp.launch.sweep.planner import Planner
from ncp.model import export_model, generate, load_drafter, load_model, speculate
from ncp.model.config import YarnConfig
from ncp.model.storage.loading import context_length, open_model
from ncp.model.weights import fill
from ncp.train import train
from ncp.train.tasks import task_class

SHAPES = {
    "all": {"graft.routes": "all"},
    "routes": {"graft.concept_layers": 0},
    "concepts": {"graft.routes": "none", "graft.concept_layers": 2, "graft.after": 1},
    "within": {"graft.routes": "within", "graft.after": 3},
}
GRAFT = {"graft.routes": "all", "graft.frozen_steps": 2, "optim.lr": 1e-3}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    family_model(folder / "llama", "Llama", tie_word_embeddings=True)
    family_model(folder / "olmo3", "Olmo3", sliding_window=4, num_hidden_layers=6)
    ours = PLAIN | {"decoder_layers": 5, "vocab_size": VOCAB, "yarn": YarnConfig(4.0, 8)}
    write_model(folder / "ours", lively_model(**ours))
    return folder


@pytest.fixture(scope="module")
def grafted(bases, shards, tmp_path_factory):
    keeping = {"checkpoint.every": 1, "checkpoint.keep": None}
    return run(shards, tmp_path_factory.mktemp("grafted"), GRAFT | keeping | {"train.init_from": bases / "llama"})


@pytest.mark.parametrize("base", ["llama", "olmo3", "ours"])
@pytest.mark.parametrize("shape", SHAPES)
def test_at_step_0_the_logits_are_the_bases(bases, base, shape):
    recipe = small_recipe("shards", "run", SHAPES[shape] | {"train.init_from": bases / base})
    parent, tokens = open_model(bases / base), random_tokens(2, 30)
    recipe.model = task_class(recipe).architecture(recipe, parent)
    task = task_class(recipe)(recipe)
    fill(model := task.model.to_empty(device="cpu"), task.first_values(parent))
    assert model.config.has_concepts == (shape != "routes")
    for dtype in torch.float32, torch.bfloat16:
        assert model.to(dtype)(tokens).logits.equal(load_model(bases / base, dtype=dtype)(tokens).logits)


def test_the_base_is_frozen_at_first_and_then_learns_more_slowly(grafted, bases):
    base, (first, second, third) = load_model(bases / "llama"), (saved_state(grafted, step) for step in (1, 2, 3))
    assert second["embed.weight"].equal(base.embed.weight)
    assert second["decoder.stack.blocks.1.attention.key.weight"].equal(
        base.decoder.stack.blocks[3].attention.key.weight
    )
    assert not third["embed.weight"].equal(base.embed.weight)
    # AdamW's first step has the size of the learning rate.
    assert first["decoder.fusion_scale"].abs().item() == pytest.approx(10 * rows(grafted)[0]["lr"], rel=1e-3)
    assert (third["embed.weight"] - base.embed.weight).abs().max() < rows(grafted)[2]["lr"]
    assert rows(grafted)[-1]["val/ntp"] < rows(grafted)[2]["val/ntp"]


def test_routes_do_not_depend_on_the_size_of_the_stream():
    model, tokens = lively_model(torch.float64, **PLAIN | {"routes": "within"}, grafted=True), random_tokens(1, 9)
    expected = model(tokens).logits
    with torch.no_grad():  # all that writes to the stream
        for name, parameter in model.named_parameters():
            if name.endswith(("embed.weight", "attention_norm.weight", "feed_forward_norm.weight")):
                parameter *= 800
            elif name.endswith(("value.weight", "gate.weight", "up.weight")):
                parameter /= 800
    torch.testing.assert_close(model(tokens).logits, expected, atol=0.01, rtol=0)


def test_it_resumes_branches_and_shards(grafted, bases, shards, tmp_path):
    changes = GRAFT | {"train.init_from": bases / "llama"}
    run(shards, tmp_path / "paused", changes | {"train.stop_at": 1})
    with pytest.raises(InputError, match=r"graft\.frozen_steps was 2, is 0"):
        run(shards, tmp_path / "paused", {key: each for key, each in changes.items() if "frozen" not in key})
    train(load_recipe(tmp_path / "paused"))
    assert_same_run(tmp_path / "paused", grafted)

    going_on = {"train.init_from": grafted / "checkpoints/step-00000001", "train.init_with": "progress"}
    branch = run(shards, tmp_path / "branch", GRAFT | going_on | {"train.recompute": "full"}, ranks=2)
    assert rows(branch)[-1]["val/ntp"] == pytest.approx(rows(grafted)[-1]["val/ntp"], rel=1e-3)


def test_the_result_is_an_ordinary_ncp_model(grafted, shards, tmp_path):
    assert "probe/ntp_other_concepts" in rows(grafted)[-1]
    short = {"train.init_from": grafted, "train.steps": 2}
    assert rows(run(shards, tmp_path / "vq", short | {"adapt.method": "vq"}))[-1]["change/val/ntp"] != 0
    drafter = run(shards, tmp_path / "drafter", short | {"draft.layers": 1, "draft.block": 3, "draft.mixer_group": 4})
    export_model(grafted, tmp_path / "out")
    assert context_length(open_model(tmp_path / "out")) == 64, "the base's, not the 18 tokens of the graft's rows"
    model, prompts = load_model(tmp_path / "out"), random_tokens(2, 5).tolist()
    assert speculate(model, load_drafter(drafter, grafted), prompts, 12) == generate(load_model(grafted), prompts, 12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"graft.after": 4}, "some of 4 layers"),
        ({"model.width": 64}, r"model\.width was 32, is 64"),
        ({"model.segments": 5}, "multiple of model.segments"),
        ({"adapt.method": "full"}, "must be null"),
        ({"train.init_from": None}, "name one in train.init_from"),
    ],
)
def test_impossible_grafts_are_refused(changes, message, bases, shards, tmp_path):
    with pytest.raises(InputError, match=message):
        run(shards, tmp_path, GRAFT | {"train.init_from": bases / "llama"} | changes)


def test_the_users_parts_are_new_too_and_may_not_look_ahead(bases, shards, tmp_path):
    def with_part(role, class_name):
        file = Path(__file__).parents[2] / "support/own_parts.py"
        own = {f"model.parts.{role}.file": file, f"model.parts.{role}.class_name": class_name}
        return GRAFT | own | {"train.init_from": bases / "llama"}

    with pytest.raises(InputError, match="depends on later tokens"):
        run(shards, tmp_path, with_part("pooling", "Peeking"))
    gains = [
        saved_state(run(shards, tmp_path, with_part("block", "PreNormBlock") | {"train.stop_at": step}))
        for step in (1, 2)
    ]
    assert len({1.0, *(each["encoder.blocks.0.gain"].item() for each in gains)}) == 3


def test_a_model_is_grafted_once(grafted, shards, tmp_path):
    going_on = {"train.init_from": grafted, "train.init_with": "optimizer", "graft.concept_layers": 3}
    with pytest.raises(InputError, match="graft section is not that of"):
        run(shards, tmp_path, GRAFT | going_on)
    with pytest.raises(InputError, match="needs a plain model"):
        run(shards, tmp_path, GRAFT | {"train.init_from": grafted})


@pytest.mark.parametrize("sweep", ["graft-gpu", "graft-laptop"])
def test_the_sweeps_give_three_arms_the_same_tokens(sweep, bases, shards):
    planner = Planner(sweep, [f"train.init_from={bases / 'llama'}", f"data.paths={shards}", "run.seed=1"])
    recipes = [each.recipe for each in planner.runs()]
    plain, routes, whole = map(planner.architecture, recipes)
    assert plain == open_model(bases / "llama").config
    assert (routes.routes, routes.has_concepts, whole.routes, whole.has_concepts) == ("within", False, "all", True)
    assert len({(each.train.steps, each.tokens_a_step, each.run.seed) for each in recipes}) == 1


def test_the_plan_takes_its_size_from_the_base(grafted, bases):
    plan = json.loads(command("plan", "graft", f"train.init_from={bases / 'llama'}", "--json"))
    assert plan["parameters"] == json.loads((grafted / "run.json").read_text())["parameters"]
