"""Parts that a recipe names: the examples, and those of support/own_parts.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from models import random_tokens
from runs import VOCAB, assert_same_run, ncp, overrides, rows, run, saved_state, saved_steps, small_recipe
from stored_models import command
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from ncp.errors import InputError
from ncp.launch import load_recipe
from ncp.launch.recipe import resolved_yaml
from ncp.launch.sweep.planner import Planner
from ncp.model import Labels, export_model, generate, hf, load_model, new_model, user_code
from ncp.model.cost import flops_per_token, parameter_count
from ncp.model.parameters import declarations
from ncp.train import train

ROOT = Path(__file__).parents[1]
EXAMPLES, OWN = ROOT / "examples", ROOT / "tests/support/own_parts.py"


def part(name, class_name, file=OWN, **options):
    settings = {"file": file, "class_name": class_name} | {f"options.{key}": each for key, each in options.items()}
    return {f"model.parts.{name}.{key}": each for key, each in settings.items()}


POOLING = part("pooling", "AttentionPooling", EXAMPLES / "attention_pooling.py", heads=2)
NEXT_CODE = part("next_code", "NextCodeLoss", EXAMPLES / "next_code_loss.py")
ALL = {
    **part("block", "PreNormBlock", scale=0.5),
    **part("quantiser", "StraightThrough"),
    **part("forecast", "Regression"),
    **part("energy", "Energy"),
    **POOLING,
    **NEXT_CODE,
    "loss.added.energy": 0.01,
}


def config_with(changes):
    return small_recipe("shards", "run", changes).model


@pytest.fixture(scope="module")
def trained(shards, tmp_path_factory):
    return run(shards, tmp_path_factory.mktemp("parts") / "run", ALL)


@pytest.fixture
def forget(monkeypatch):
    """As in a new process, which has run no part's file."""
    return lambda: monkeypatch.setattr(user_code, "_loaded", {})


def assert_like_losses(first, second):
    for ours, theirs in zip(rows(first), rows(second), strict=True):
        losses = [key for key in ours if key.startswith(("loss/", "val/"))]
        assert [ours[key] for key in losses] == pytest.approx([theirs[key] for key in losses], rel=2e-3)


def test_parts_that_change_nothing_train_and_cost_as_the_built_in_ones(shards, tmp_path):
    same = {}
    for role in "block", "pooling", "quantiser", "forecast":
        same |= part(role, f"Same{role.title()}")
    assert_like_losses(run(shards, tmp_path / "same", same), run(shards, tmp_path / "built-in"))
    ours, built_in = (flops_per_token(config_with(each), 16).total for each in (same, {}))
    assert ours == pytest.approx(built_in, rel=0.01)


def test_attention_pooling_starts_as_the_mean_and_is_its_definition():
    model, tokens = new_model(config_with(POOLING)), random_tokens(2, 14, VOCAB)
    torch.testing.assert_close(model(tokens).logits, new_model(config_with({}))(tokens).logits)
    pooling, chunk = model.concepts.pooling, torch.randn(4, 20, generator=torch.manual_seed(0))
    for each in pooling.parameters():
        torch.nn.init.normal_(each)
    heads = [
        (chunk @ pooling.scorer.weight[head] + pooling.position_bias[:, head]).softmax(0) @ chunk.chunk(2, 1)[head]
        for head in range(2)
    ]
    torch.testing.assert_close(pooling(chunk[None, None])[0, 0], torch.cat(heads))


def test_the_next_code_loss_is_a_cross_entropy_without_the_padding():
    model, tokens = new_model(config_with(NEXT_CODE)), random_tokens(2, 17, VOCAB)
    real, concepts = torch.arange(17) < torch.tensor([[17], [11]]), model(tokens).concepts
    expected = sum(
        F.cross_entropy(concepts.scores[row, place], concepts.codes[row, place + 1])
        for row, forecasts in enumerate([3, 1])
        for place in range(forecasts)
    )
    torch.testing.assert_close(model(tokens, Labels.of(tokens, real)).sums["next_code"], expected)


def test_added_losses_are_weighted_logged_and_validated(trained):
    row = rows(trained)[-1]
    terms = row["loss/ntp"] + row["loss/ncp"] + row["loss/vq"] + row["loss/next_code"] + 0.01 * row["loss/energy"]
    assert row["loss/total"] == pytest.approx(terms + small_recipe("shards", "run").loss.z * row["loss/z"])
    assert row["val/next_code"] > 0 and row["val/energy"] > 0


def test_a_part_says_how_its_parameters_start_and_train(trained):
    model, state = new_model(config_with(ALL)), saved_state(trained)
    block, name = model.decoder.stack.blocks[1], "decoder.stack.blocks.1"
    assert block.norm1.weight.eq(1).all() and block.gain.item() == 2
    assert not declarations(model)[f"{name}.gain"].decay
    assert {f"{name}.bypass.weight/momentum", f"{name}.gain/variance"} <= state.keys()
    learning = {key for key, first in model.named_parameters() if not first.equal(state[key])}
    assert {"concepts.pooling.scorer.weight", "concepts.forecast.output.weight"} <= learning
    assert "added_losses.energy.probe.weight" in learning


@pytest.mark.parametrize("change", [{"train.recompute": "full"}, {"train.micro_batch_size": 2}])
def test_the_layout_changes_only_the_rounding(change, trained, shards, tmp_path):
    assert_like_losses(trained, run(shards, tmp_path, ALL | change))


@pytest.mark.slow
def test_every_rank_has_the_parts(trained, shards, tmp_path):
    said = ncp("train", "tiny", *overrides(shards, tmp_path, ALL), "launch.nproc=2").stdout
    assert "FSDP2 on 2 cpu" in said
    assert_like_losses(trained, tmp_path)


def test_a_block_compiles_whole(trained, shards, tmp_path, monkeypatch):
    graphs, compile_ = [], torch.compile

    def counted(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda call, **_: compile_(call, backend=counted, fullgraph=True))
    assert_like_losses(trained, run(shards, tmp_path, ALL | {"train.compile": True}))
    assert any("bypass" in graph.code for graph in graphs)


def test_a_resume_needs_only_the_run_folder_and_repeats_random_draws(shards, tmp_path, forget):
    file = shutil.copy(OWN, tmp_path / "mine.py")
    changes = part("block", "PreNormBlock", file, dropout=0.5)
    run(shards, tmp_path / "whole", changes)
    run(shards, tmp_path / "paused", changes | {"train.stop_at": 2})
    file.unlink()
    forget()
    train(load_recipe((tmp_path / "paused").rename(tmp_path / "moved")))
    assert_same_run(tmp_path / "whole", tmp_path / "moved")


def test_changed_code_is_noticed_and_recorded(shards, tmp_path):
    file = shutil.copy(OWN, tmp_path / "mine.py")
    changes, folder = part("forecast", "Regression", file), tmp_path / "run"
    run(shards, folder, changes | {"train.stop_at": 2})
    file.write_bytes(b"\xef\xbb\xbf" + OWN.read_bytes().replace(b"\n", b"\r\n"))
    run(shards, folder, changes | {"train.stop_at": 3})

    file.write_text(OWN.read_text().replace("+ self.output(states)", "- self.output(states)"))
    with pytest.raises(InputError, match=r"model\.parts\.forecast\.digest was \w+, is \w+"):
        run(shards, folder, changes)
    digest = config_with(changes).parts["forecast"].digest
    run(shards, folder, changes | {"model.parts.forecast.digest": digest})
    [change] = json.loads((folder / "run.json").read_text())["history"]["changes"]
    assert (change["step"], change["after"]) == (3, digest)
    assert {each.read_text() for each in (folder / "code").iterdir()} == {OWN.read_text(), file.read_text()}


def test_code_with_other_parameters_cannot_resume(shards, tmp_path):
    file = shutil.copy(OWN, tmp_path / "mine.py")
    changes, folder = part("energy", "Energy", file), tmp_path / "run"
    run(shards, folder, changes | {"train.stop_at": 2})
    for old, new in ("width, 3,", "width, 4,"), ("self.probe", "self.sensor"):
        file.write_text(OWN.read_text().replace(old, new))
        digest = config_with(changes).parts["energy"].digest
        with pytest.raises(InputError, match=r"added_losses\.energy"):
            run(shards, folder, changes | {"model.parts.energy.digest": digest})
    assert saved_steps(folder) == [2]


def test_opening_runs_no_code_unless_asked(shards, tmp_path, forget):
    mark, file = tmp_path / "ran", tmp_path / "mine.py"
    file.write_text(f"{OWN.read_text()}\nopen({str(mark)!r}, 'w').close()\n")
    folder = run(shards, tmp_path / "run", part("forecast", "Regression", file))
    export_model(folder, tmp_path / "export")
    tokens = random_tokens(1, 9, VOCAB)
    logits = load_model(folder)(tokens).logits
    assert str(tmp_path) not in (tmp_path / "export/config.json").read_text()
    file.unlink()

    for model in folder, tmp_path / "export":
        mark.unlink()
        forget()
        for opening in (
            lambda model: load_model(model),
            lambda model: export_model(model, tmp_path / "again"),
            lambda model: command("eval", model, "--shards", shards),
            lambda model: run(shards, tmp_path / "branch", {"train.init_from": model}),
        ):
            with pytest.raises(InputError, match="--trust-code"):
                opening(model)
        command("report", folder, "--out", tmp_path / "report.html")
        assert not mark.exists()
        assert load_model(model, trust_code=True)(tokens).logits.equal(logits)
    forget()
    wrapped = AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    assert isinstance(wrapped, hf.NCPForCausalLM)
    torch.testing.assert_close(wrapped(tokens).logits, logits)


def test_a_model_needs_no_code_for_its_added_losses(shards, tmp_path, forget):
    folder = run(shards, tmp_path / "run", NEXT_CODE | part("energy", "Energy"))
    forget()
    export_model(folder, tmp_path / "export")
    tokens = random_tokens(1, 9, VOCAB)
    assert load_model(folder)(tokens).logits.equal(load_model(tmp_path / "export")(tokens).logits)
    assert not list((tmp_path / "export").glob("part-*"))


def test_generation_is_the_greedy_text_of_whole_passes(trained):
    model, text = load_model(trained), [3, 4, 5]
    for _ in range(11):
        text.append(model(torch.tensor([text])).logits[0, -1].argmax().item())
    assert generate(model, [text[:3]], 11) == [text[3:]]
    with pytest.raises(InputError, match=r"cannot generate.*Convolving"):
        generate(new_model(config_with(part("block", "Convolving"))), [text], 1)


def test_a_branch_adds_a_part_and_adapts_it(shards, tmp_path, forget, capsys):
    parent = run(shards, tmp_path / "parent")
    branch = run(shards, tmp_path / "branch", POOLING | {"train.init_from": parent, "optim.lr": 1e-9})
    assert "2 tensor(s) are not in that model" in capsys.readouterr().out
    assert rows(branch)[-1]["val/ntp"] == pytest.approx(rows(parent)[-1]["val/ntp"], abs=1e-5)
    forget()
    adapting = {"train.init_from": branch, "train.trust_code": True, "adapt.method": "lora"}
    run(shards, tmp_path / "lora", adapting | {"train.stop_at": 2})
    forget()
    assert train(load_recipe(tmp_path / "lora")) == 6


def test_a_branch_adds_a_part_on_the_way_or_drops_it(trained, shards, tmp_path):
    parent = run(shards, tmp_path / "parent", {"train.stop_at": 2})
    run(shards, tmp_path / "added", POOLING | {"train.init_from": parent, "train.init_with": "progress"})
    assert rows(tmp_path / "added")[0]["step"] == 3
    ablation = {"train.init_from": trained, "model.parts.pooling": None, "train.stop_at": 1}
    run(shards, tmp_path / "dropped", ablation)
    (tmp_path / "job.yaml").write_text(resolved_yaml(small_recipe(shards, tmp_path / "queued", ablation)))
    for source, folder in ("dropped", "dropped"), ("job.yaml", "queued"):
        train(load_recipe(tmp_path / source))
        assert set(load_model(tmp_path / folder).config.parts) == {"block", "quantiser", "forecast"}


def test_a_script_that_names_another_file_does_not_get_the_old_code(shards, tmp_path):
    recipe = small_recipe(shards, tmp_path / "run", part("forecast", "Regression"))
    (tmp_path / "other.py").write_text(OWN.read_text() + "# changed")
    recipe.model.parts["forecast"].file = str(tmp_path / "other.py")
    train(recipe)
    [kept] = (tmp_path / "run/checkpoints").glob("*/part-*.py")
    assert kept.read_text() == (tmp_path / "other.py").read_text()


def test_the_plan_counts_a_part_or_says_that_it_cannot(shards, trained):
    config, tokens = config_with(ALL), random_tokens(1, 16, VOCAB)
    assert json.loads((trained / "run.json").read_text())["parameters"] == parameter_count(config)

    def counted(config):
        with FlopCounterMode(display=False) as counter:
            new_model(config)(tokens, Labels.of(tokens))
        return 3 * counter.get_total_flops() / 16

    built_in = config_with({})
    gain = flops_per_token(config, 16).total - flops_per_token(built_in, 16).total
    assert gain == pytest.approx(counted(config) - counted(built_in), rel=0.02)
    said = command("plan", "tiny", *overrides(shards, "run", part("pooling", "Branching")))
    assert "count only the weights of Branching" in " ".join(said.split())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (part("pooling", "Undeclared"), r"concepts\.pooling\.norm1\.weight does not say how it starts"),
        (part("pooling", "Buffered"), r"concepts\.pooling\.shares is a buffer"),
        (part("pooling", "Bare"), r"concepts\.pooling\.shares is a buffer or a bare tensor"),
        (part("pooling", "Frozen"), r"Frozen\.shares is frozen"),
        (part("pooling", "Unstorable"), "options cannot be stored"),
        (part("block", "PeekingLater"), "depends on later tokens.*PeekingLater"),
        (part("values", "Energy"), "PyTorch uses that name"),
        (part("pooling", "Misshapen"), r"Misshapen must return the shape \[1, 4, 20\]"),
        (part("pooling", "Peeking"), "depends on later tokens.*Peeking"),
        (part("pooling", "Regression"), r"must extend ncp\.model\.parts\.Pooling"),
        (part("poling", "SamePooling"), "did you mean pooling"),
        (part("block", "PrenormBlock"), "did you mean PreNormBlock"),
        (part("block", "PreNormBlock", scael=2), r"model\.parts\.block\.options\.scael; did you mean scale"),
        (part("block", "PreNormBlock", scale="big"), "scale must be of type float"),
        (part("block", "PreNormBlock", "nowhere.py"), r"there is no file .*nowhere\.py"),
        (POOLING | {"model.parts.pooling.options.heads": 3}, r"attention_pooling\.py, line \d+.*must divide"),
        ({"loss.added.next_code": 1}, "next_code"),
    ],
)
def test_mistakes_are_named(changes, message, shards, tmp_path):
    with pytest.raises(InputError, match=message):
        run(shards, tmp_path, changes)
    assert not saved_steps(tmp_path)


def test_faults_in_the_file_are_named(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "helper_of_mine.py").touch()
    faults = {"x = (": "SyntaxError", "\nx = y": "line 2: NameError", "import helper_of_mine": "neither recorded"}
    for text, message in faults.items():
        (tmp_path / "mine.py").write_text(text)
        with pytest.raises(InputError, match=message):
            config_with(part("pooling", "Mine", tmp_path / "mine.py"))


@pytest.mark.parametrize("idea", ["attention-pooling", "next-code"])
@pytest.mark.slow
def test_each_example_is_compared_with_ncp(idea, shards, tmp_path):
    short = overrides(shards, tmp_path, {"train.steps": 2, "run.seed": 1, "model.width": 16})
    command("sweep", EXAMPLES / f"{idea}-sweep.yaml", *short)
    baseline, variant = (each.recipe for each in Planner(str(EXAMPLES / f"{idea}-sweep.yaml"), short).runs())
    assert not baseline.model.parts
    assert variant.model.parts == load_recipe(EXAMPLES / f"{idea}.yaml").model.parts
    assert json.loads(command("compare", tmp_path, "--json"))["groups"][1]["final_gap"] != 0


def test_the_ladder_gives_plain_rungs_only_the_parts_that_fit_them(shards, tmp_path):
    planned = Planner("ladder-laptop", overrides(shards, tmp_path, ALL | {"run.seed": 1})).runs()
    parts = {each.entry.rung: set(each.recipe.model.parts) for each in planned}
    assert parts["plain-equal-compute"] == {"block", "energy"} and len(parts["ncp"]) == 6


@pytest.mark.slow
def test_a_script_trains_on_one_rank_or_under_torchrun(shards, tmp_path):
    with pytest.raises(InputError, match="torchrun"):
        run(shards, tmp_path / "run", {"launch.nproc": 2})
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom ncp.launch import load_recipe\nfrom ncp.train import train\n"
        "assert train(load_recipe('tiny', sys.argv[1:])) == 6\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["--nproc-per-node=2", script, *overrides(shards, tmp_path / "run", POOLING)]
    subprocess.run([*torchrun, *arguments], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert_like_losses(tmp_path / "run", run(shards, tmp_path / "alone", POOLING))
