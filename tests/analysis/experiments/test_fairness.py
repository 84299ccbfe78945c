"""A figure is given only for like against like, and one quantity has one value wherever it is shown."""

import json
import shutil

import pytest
from runs import rows, run, write_shards
from stored_models import command
from tokenizer_families import documents, write_rows

from ncp.errors import InputError
from ncp.train.folder import RunFolder


def compared(*runs):
    return json.loads(command("compare", *runs, "--json"))


@pytest.fixture(scope="module")
def first(shards, tmp_path_factory):
    return run(shards, tmp_path_factory.mktemp("first"), {"checkpoint.every": 3})


def test_text_that_was_split_again_does_not_pass_for_held_out(tmp_path):
    text, shards, folder = write_rows(tmp_path / "a.jsonl", documents(0, 300)), tmp_path / "shards", tmp_path / "run"
    command("tokenize", text, "--train-vocab", 300, "--held-out", 0.2, "--out", shards)
    command("train", "tiny", f"data.paths={shards}", f"run.dir={folder}", "train.steps=2")
    assert json.loads(command("eval", folder, "--json"))["losses"]["held out"]["loss"] == pytest.approx(
        rows(folder)[-1]["val/ntp"]
    )
    shards.rename(tmp_path / "old")
    command("tokenize", text, "--tokenizer", tmp_path / "old", "--held-out", 0.5, "--out", shards)
    for words in ["eval", folder], ["concepts", folder]:
        with pytest.raises(InputError, match=r"has changed since the run, so .* may have been trained on"):
            command(*words)
    branching = "train", "tiny", f"train.init_from={folder}", "train.steps=1"
    command(*branching, f"data.paths={tmp_path / 'old'}", f"run.dir={tmp_path / 'branch'}")
    (tmp_path / "link").symlink_to(shards)
    for model, path in (folder, shards), (folder, tmp_path / "link"), (tmp_path / "branch", shards):
        with pytest.raises(InputError, match="cannot stand for unseen text"):
            command("eval", model, "--shards", path)
    with pytest.raises(InputError, match="tokenized again since"):
        command(*branching, f"data.paths={shards}", f"run.dir={tmp_path / 'second'}")
    adapting = f"train.init_from={folder}", f"data.paths={shards}", f"run.dir={tmp_path / 'adapted'}", "train.steps=1"
    assert "Forgetting will not be measured: the data" in command(
        "train", "adapt-small", *adapting, "data.held_out.windows=0"
    )


def test_a_resume_on_other_held_out_text_is_refused(shards, tmp_path):
    easy, hard = (write_shards(tmp_path / name, seed=seed) for seed, name in enumerate(["easy", "hard"], 1))
    run(shards, tmp_path / "run", {"data.held_out.paths": easy, "train.stop_at": 3})
    for changes in {"data.held_out.paths": hard}, {"data.held_out.paths": easy, "data.held_out.windows": 5}, {}:
        with pytest.raises(InputError, match=r"cannot resume .*held.out"):
            run(shards, tmp_path / "run", changes)


@pytest.mark.parametrize("init_with", ["weights", "optimizer"])
def test_a_branch_costs_what_it_inherited_too(shards, first, tmp_path, init_with):
    keys = {"train.init_with": init_with, "train.steps": 2, "log.validate_every": 1}
    second = run(shards, tmp_path / "second", keys | {"train.init_from": first})
    third = run(shards, tmp_path / "third", keys | {"train.init_from": second, "train.start_step": 1})
    for branch, steps in (second, 6 + 1), (third, 6 + 2 + 1):
        assert rows(branch)[0]["val/ntp"] < rows(first)[-1]["val/ntp"]
        found = compared(first, branch)["runs"][1]
        assert [found["token_fraction"], found["flop_fraction"]] == pytest.approx([steps / 6] * 2) and found[
            "time_fraction"
        ] > 1


def test_a_branch_with_progress_counts_its_parents_steps_once(shards, first, tmp_path):
    keys = {"train.init_from": first / "checkpoints/step-00000003", "train.init_with": "progress"}
    assert compared(first, run(shards, tmp_path, keys))["runs"][1]["token_fraction"] == pytest.approx(1)


def test_a_branch_of_a_model_of_unknown_cost_compares_only_with_its_like(shards, first, tmp_path):
    command("export", first, "--out", tmp_path / "export")
    keys = {"train.init_from": tmp_path / "export", "train.steps": 2}
    one, other = run(shards, tmp_path / "one", keys), run(shards, tmp_path / "other", keys | {"train.steps": 4})
    result = compared(first, one)
    assert result["groups"][1]["token_fraction"] is None and result["groups"][1]["reached"] == 1
    assert f"no shares: it is not known what {tmp_path / 'export'} cost" in " ".join(result["notes"])
    assert "never" not in command("compare", first, one)
    assert compared(one, other)["runs"][1]["token_fraction"] > 1


def test_times_on_other_hardware_are_not_compared(first, tmp_path):
    other = RunFolder(shutil.copytree(first, tmp_path / "other"))
    assert compared(first, other.path)["runs"][1]["time_fraction"] == pytest.approx(1)
    other.describe(history=other.about()["history"] | {"hardware": ["8 x H100"]})
    found = compared(first, other.path)
    assert (found["runs"][1]["token_fraction"], found["runs"][1]["time_fraction"]) == (1, None)
    assert "no share of time: it ran on 8 x H100" in " ".join(found["notes"])


def test_runs_of_one_name_are_told_apart(shards, first, tmp_path):
    folders = [run(shards, tmp_path / each / "runs/mine", {"train.stop_at": 3, "run.name": "mine"}) for each in "ab"]
    result = compared(first, *folders)
    for kind in "runs", "groups":
        assert [each["name"] for each in result[kind]] == ["tiny", "a/runs/mine", "b/runs/mine"]
    assert "as unfinished: a/runs/mine, b/runs/mine." in result["notes"][-1]


def test_seeds_on_other_text_are_not_one_row(tmp_path, shards):
    keys, text = {"data.held_out.paths": shards, "train.steps": 1}, tmp_path / "text"
    folders = [run(write_shards(text, seed=seed), tmp_path / str(seed), keys | {"run.seed": seed}) for seed in (1, 2)]
    assert list(compared(*folders)["groups"][1]["differences"]) == ["digest of the training data"]


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_probes_of_the_log_are_those_of_ncp_eval(shards, tmp_path, ranks):
    sources = {"data.sources.a": shards, "data.sources.b": write_shards(tmp_path / "b", 700, seed=1)}
    folder = run("null", tmp_path / "run", sources | {"data.held_out.windows": 10, "optim.lr": 0.03}, ranks)
    logged, found = rows(folder)[-1], json.loads(command("eval", folder, "--json"))["losses"]
    a, b = found["held out: a"], found["held out: b"]
    assert (a["tokens"], b["tokens"]) == (5 * 17, 17) and "probe/ntp_other_concepts" not in b["probes"]
    for name, each in ("a", a), ("b", b):
        ours = {key: value for key, value in each["probes"].items() if key.startswith("probe/ntp")}
        assert {key: logged[f"{key}/{name}"] for key in ours} == pytest.approx(ours, abs=1e-5)
    rise = a["probes"]["probe/ntp_other_concepts"] - a["probes"]["probe/ntp"]
    assert (
        logged["probe/ntp_other_concepts"] - logged["probe/ntp"] == pytest.approx(rise, abs=1e-5) and abs(rise) > 1e-4
    )


def test_parents_and_data_are_known_by_their_content(first, shards, tmp_path):
    def branch(name, step, seed, place="model", data=shards):
        shutil.rmtree(tmp_path / place, ignore_errors=True)
        command("export", first / f"checkpoints/step-{step:08d}", "--out", tmp_path / place)
        return run(data, tmp_path / name, {"train.init_from": tmp_path / place, "run.seed": seed, "train.steps": 2})

    early, late = branch("early", 3, 0), branch("late", 6, 1)
    moved = branch("moved", 3, 2, "elsewhere", shutil.copytree(shards, tmp_path / "copy"))
    found = compared(early, moved, late)
    assert len(found["groups"]) == 2 and list(found["groups"][1]["differences"]) == ["digest of the parent"]
    assert found["runs"][2]["token_fraction"] is None
