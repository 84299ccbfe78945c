"""A run does what it was told, and keeps what it made."""

import errno
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from data_server import FaultyServer
from runs import assert_same_run, overrides, results, rows, run, saved_state, saved_steps, small_recipe, write_shards
from stored_models import command

from ncp.errors import InputError
from ncp.launch.recipe import load_recipe, resolved_yaml
from ncp.launch.slurm.submit import refuse_before_queuing
from ncp.model import Sampling, generate, load_model
from ncp.model.config import YarnConfig
from ncp.train.folder import RunFolder
from ncp.train.loop import train
from ncp.train.tasks import architecture_from_parent
from ncp.train.trainer import Trainer

OWN = {"optim.lr": 1e-4, "loss.ncp": 0, "checkpoint.every": 1, "checkpoint.keep": None}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def finished(shards, tmp_path_factory):
    return run(shards, tmp_path_factory.mktemp("finished"), OWN)


@pytest.fixture
def paused(shards, tmp_path):
    return run(shards, tmp_path / "run", OWN | {"train.stop_at": 4})


def test_an_override_that_is_left_out_is_refused_and_the_folder_resumes_as_it_was(shards, paused, finished):
    before = contents(paused)
    with pytest.raises(InputError, match="cannot resume") as refusal:
        run(shards, paused)
    for words in (
        "optim.lr was 0.0001, is 0.005",
        "loss.ncp was 0.0, is 1.0",
        "keep was null, is 2",
        "every was 1, is 20",
    ):
        assert words in str(refusal.value)
    assert contents(paused) == before
    command("train", paused.rename(paused.with_name("renamed")))
    assert_same_run(paused.with_name("renamed"), finished)
    assert saved_steps(paused.with_name("renamed")) == [1, 2, 3, 4, 5, 6]


def test_a_key_that_is_typed_changes_and_is_shown_with_its_step(shards, paused, finished):
    assert "From here on: optim.lr was 0.0001, is 0.0002." in command(
        "train", paused, "optim.lr=2e-4", "train.stop_at=5"
    )
    command("train", paused)
    assert [
        ours["lr"] / theirs["lr"] for ours, theirs in zip(rows(paused), rows(finished), strict=True)
    ] == pytest.approx([1, 1, 1, 1, 2, 2])
    changes = json.loads(command("compare", finished, paused, "--json"))["runs"][1]["changes"]
    assert changes == [{"step": 4, "key": "optim.lr", "before": 1e-4, "after": 2e-4}]
    command("report", paused)
    for shown in command("compare", finished, paused), (paused / "report.html").read_text():
        assert "changed after step 4: optim.lr was 0.0001, is 0.0002" in shown


def test_an_edit_of_the_file_is_not_typed_but_one_from_python_and_a_jobs_is(shards, paused, tmp_path):
    edited = small_recipe(shards, paused, OWN | {"optim.lr": 2e-4, "train.stop_at": 5})
    (tmp_path / "mine.yaml").write_text(resolved_yaml(edited))
    with pytest.raises(InputError, match=r"optim\.lr was 0\.0001, is 0\.0002"):
        train(load_recipe(tmp_path / "mine.yaml"))
    (tmp_path / "job.yaml").write_text(resolved_yaml(edited, with_typed=True))
    assert train(load_recipe(tmp_path / "job.yaml")) == 5
    recipe = load_recipe(tmp_path / "mine.yaml")
    recipe.optim.lr, recipe.train.stop_at = 3e-4, None
    assert train(recipe) == 6


def test_a_setting_that_no_step_would_have_is_refused(shards, finished):
    with pytest.raises(InputError, match=r"at step 6 already.*optim\.lr was 0\.0001, is 0\.01"):
        run(shards, finished, OWN | {"optim.lr": 0.01})


def test_an_extended_run_keeps_its_finished_model_and_its_rate_climbs_back(shards, tmp_path):
    quick = {"checkpoint.every": 2, "optim.warmup_steps": 4, "log.validate_every": None, "train.steps": 8}
    whole = run(shards, tmp_path / "whole", quick)
    paused = shutil.copytree(whole, tmp_path / "paused")
    run(shards, whole, quick | {"train.steps": 16})
    assert saved_steps(whole) == [8, 14, 16]

    def scheduled(step):
        return 5e-3 * (0.1 + 0.45 * (1 + math.cos(math.pi * (step - 4) / 12)))

    share = 5e-4 / scheduled(8)
    expected = [scheduled(step) * min(share + (1 - share) * (step - 8) / 4, 1) for step in range(8, 17)]
    assert [row["lr"] for row in rows(whole)[7:]] == pytest.approx(expected)
    run(shards, paused, quick | {"train.steps": 16, "train.stop_at": 9})
    command("train", paused)
    assert_same_run(paused, whole)


def branch(shards, parent, folder, *keys):
    given = [each for each in overrides(shards, folder, {"train.steps": 2}) if not each.startswith("model.")]
    return command("train", "tiny", *given, f"train.init_from={parent}", *keys)


def test_a_typed_model_key_takes_effect_on_a_branch_and_on_its_resume(shards, finished, tmp_path):
    keys = "model.yarn.factor=8", "model.rope_base=1e6"
    branch(shards, finished, tmp_path, *keys, "train.stop_at=1")
    with pytest.raises(InputError, match=r"model\.rope_base was 1000000\.0, is 2000000\.0"):
        branch(shards, finished, tmp_path, "model.rope_base=2e6")
    branch(shards, finished, tmp_path, *keys)
    config = load_model(tmp_path).config
    assert (config.rope_base, config.yarn.factor, config.yarn.original_length, config.width) == (1e6, 8, 18, 20)


def test_a_bundled_long_recipe_stretches_its_parent_from_that_ones_length(shards, finished, tmp_path):
    keys = [each for each in overrides(shards, tmp_path / "long") if not each.startswith("model.")]
    keys += [f"train.init_from={finished}", "data.seq_len=144", "data.eos_id=5", "train.steps=2"]
    assert "stretches" not in command("train", "ncp-laptop-long", *keys, "train.stop_at=1")
    command("train", "ncp-laptop-long", *keys)
    yarn = load_model(tmp_path / "long").config.yarn
    assert (yarn.factor, yarn.original_length, yarn.concept_length) == (8, 18, None)
    said = command("train", "ncp-laptop-long", *keys, "model.yarn=null", f"run.dir={tmp_path / 'bare'}")
    assert "knows 18 positions, not 144. model.yarn.factor=8 stretches them" in said
    assert load_model(tmp_path / "bare").config.yarn is None


def test_yarn_starts_from_the_parents_length_in_a_runs_own_recipe_and_in_a_jobs(finished, tmp_path):
    parent = f"train.init_from={finished}"
    (job := tmp_path / "job.yaml").write_text(resolved_yaml(load_recipe("ncp-laptop-long", [parent]), with_typed=True))
    for recipe in load_recipe(job), load_recipe(finished / "recipe.yaml", [parent, "model.yarn.factor=8"]):
        assert architecture_from_parent(recipe).yarn == YarnConfig(8, 18)


@pytest.mark.parametrize(
    "keys", [["model.concept_layers=2"], ["model.mtp=true"], ["model.window=3", "adapt.method=vq"]]
)
def test_a_model_key_that_cannot_take_effect_is_refused(shards, finished, tmp_path, keys):
    with pytest.raises(InputError, match=f"{keys[0].partition('=')[0]} was"):
        branch(shards, finished, tmp_path, *keys)


def test_model_keys_in_a_users_file_count_and_a_bundled_recipes_yield(shards, finished, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: tiny\nmodel: {window: 3}\n")
    given = [each for each in overrides(shards, tmp_path / "run") if not each.startswith("model.")]
    (tmp_path / "job.yaml").write_text(
        resolved_yaml(load_recipe(tmp_path / "mine.yaml", [*given, f"train.init_from={finished}"]))
    )
    train(load_recipe(tmp_path / "job.yaml"))
    assert (load_model(tmp_path / "run").config.window, load_model(tmp_path / "run").config.width) == (3, 20)


def test_a_key_without_effect_is_named(shards, tmp_path):
    said = command("train", "tiny", *overrides(shards, tmp_path), "loss.mtp=1", "adapt.rank=2", "launch.nodes=2")
    assert re.findall(r"(\S+) has no effect", said) == ["adapt.rank", "loss.mtp"]
    assert "launch.nodes=2: only ncp submit" in said


@pytest.mark.parametrize("mishap", ["pruned", "project moved", "both", "parent moved"])
@pytest.mark.parametrize("keys", [[], ["adapt.method=vq"]])
def test_a_branch_resumes_when_its_parent_is_gone_or_has_moved(shards, finished, tmp_path, monkeypatch, mishap, keys):
    shutil.copytree(finished, tmp_path / "project/first")
    monkeypatch.chdir(tmp_path / "project")
    parent = "first/checkpoints/step-00000002"
    branch(shards, parent, "second", *keys, "train.stop_at=1")
    with pytest.raises(InputError, match=r"train\.init_from was|has other weights"):
        branch(shards, "first/checkpoints/step-00000003", "second", *keys)
    if mishap in ("pruned", "both"):
        shutil.rmtree(parent)
    if mishap in ("project moved", "both"):
        monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    if mishap == "parent moved":
        parent = Path(parent).rename("kept")
    assert "Finished at step 2" in branch(shards, parent, "second", *keys)


def test_a_branch_with_another_batch_size_goes_on_at_the_same_place(shards, tmp_path, monkeypatch):
    read, own_part = [], Trainer.own_part
    monkeypatch.setattr(
        Trainer, "own_part", lambda self, batch: read.extend(batch.tokens.tolist()) or own_part(self, batch)
    )
    skipping = OWN | {"train.skip_batches": "[[2, 2]]"}
    parent = run(shards, tmp_path / "parent", skipping)
    straight, read[:] = read[:], []
    keys = {
        "train.init_from": parent / "checkpoints/step-00000002",
        "train.init_with": "progress",
        "train.batch_size": 4,
    }
    run(shards, tmp_path / "branch", skipping | keys | {"train.stop_at": 4})
    run(shards, tmp_path / "branch", skipping | keys)
    assert read == straight[10:26]
    assert [row["tokens"] / 18 for row in rows(tmp_path / "branch")] == [14, 18, 22, 26]
    shown = command("data", tmp_path / "branch", "--step", 3, "--row", 0)
    assert " ".join(map(str, read[0])) in shown


def test_a_run_without_its_optimiser_files_is_not_touched(shards, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    for path in folder.glob("checkpoints/*/optimizer-*"):
        path.unlink()
    before = contents(folder)
    run(shards, folder, OWN)
    with pytest.raises(InputError, match=r"has lost its optimiser files.*train\.init_from="):
        run(shards, folder, OWN | {"train.steps": 9})
    assert contents(folder) == before
    assert generate(load_model(folder), [[1]], 5) == generate(load_model(finished), [[1]], 5)


@pytest.mark.parametrize("name", ["checkpoints/step-00000010/model.pt", "checkpoint-500/a", "config.json", "base/a"])
def test_a_folder_that_is_not_ours_is_not_touched(shards, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="is not a run folder, and holds"):
        run(shards, tmp_path)
    assert contents(tmp_path) == before


def test_a_checkpoint_into_which_a_user_has_put_files_is_not_pruned(shards, paused):
    (paused / "checkpoints/step-00000002/notes.txt").write_text("mine")
    assert saved_steps(run(shards, paused, OWN | {"checkpoint.keep": 1})) == [2, 6]


def test_a_base_on_another_file_system_is_copied(shards, finished, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    branch(shards, shutil.copytree(finished, tmp_path / "base"), tmp_path / "run", "adapt.method=vq")
    shutil.rmtree(tmp_path / "base")
    assert torch.equal(load_model(tmp_path / "run").head.weight, saved_state(finished)["head.weight"])


@pytest.mark.parametrize("windows", [7, 0])
def test_a_run_that_diverges_fails_and_keeps_its_last_good_checkpoint(shards, paused, finished, windows, tmp_path):
    keys = {"data.held_out.windows": windows, "checkpoint.every": 1, "checkpoint.keep": 1, "log.validate_every": None}
    folder = run(shards, tmp_path / "diverging", keys | {"train.steps": 12, "train.stop_at": 2})
    for _ in range(2):
        with pytest.raises(InputError, match=r"the run diverged: .*not finite.*optim\.lr"):
            run(shards, folder, keys | {"train.steps": 12, "optim.lr": 1e30, "checkpoint.keep": 2})
    assert saved_steps(folder)[0] == 2 and results(folder)[-1]["loss/ntp"] is None
    for sampling in Sampling(), Sampling(temperature=1):
        with pytest.raises(InputError, match="logits are not finite"):
            generate(load_model(folder), [[1, 2]], 3, sampling)
    if windows:
        assert json.loads(command("compare", finished, folder, "--json"))["runs"][1]["state"] == "diverged"
        with pytest.raises(InputError, match="is not finite"):
            command("eval", folder)


@pytest.mark.parametrize("name", [".recipe.yaml.partial", ".run.json.partial", "metrics.jsonl"])
def test_a_full_disk_is_named_with_the_path(shards, paused, name, monkeypatch):
    real = Path.open

    def opened(path, mode="r", *arguments, **options):
        return real(Path("/dev/full") if path.name == name and mode[0] in "wa" else path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", opened)
    with pytest.raises(InputError, match=f"cannot write {paused}/{name.strip('.').removesuffix('.partial')}: No space"):
        run(shards, paused, OWN | {"optim.lr": 1e-3})


def test_a_job_is_refused_before_it_is_queued(shards, paused):
    refuse_before_queuing(small_recipe(shards, paused, OWN | {"optim.lr": 1e-3}), RunFolder(paused))
    with pytest.raises(InputError, match=r"optim\.lr was 0\.0001"):
        refuse_before_queuing(small_recipe(shards, paused), RunFolder(paused))


def test_a_resume_on_remote_shards_does_not_open_them_all_again(tmp_path):
    for number in range(20):
        write_shards(tmp_path / f"host/{number}", 400, seed=number)
    (tmp_path / "host/mix.txt").write_text("".join(f"a,{n}/part-{part}.npy\n" for n in range(20) for part in (0, 1)))
    server, asked = FaultyServer(tmp_path / "host"), []
    server.fault = lambda path, _: asked.append(path)
    keys = {"data.mix": f"{server.url}/mix.txt", "data.held_out.windows": 0, "train.steps": 2, "train.batch_size": 1}
    try:
        run("null", tmp_path / "run", keys | {"train.stop_at": 1})
        first, asked[:] = set(asked), []
        run("null", tmp_path / "run", keys)
    finally:
        server.stop()
    assert len(first) == 41 and "mix.txt" not in asked and len(set(asked)) <= 8 + 4


def test_the_climb_of_an_extension_starts_from_the_last_learning_rate(shards, tmp_path):
    run(shards, tmp_path, {"train.stop_at": 4})
    command("train", tmp_path, "train.steps=40", "optim.rewarm_steps=20", "train.stop_at=7")
    lrs = [row["lr"] for row in rows(tmp_path)][3:]
    assert lrs == sorted(lrs) and lrs[-1] < 1.3 * lrs[0]


def test_a_failed_extension_leaves_the_finished_run(shards, tmp_path):
    finished = results(run(shards, tmp_path))
    with pytest.raises(InputError, match="diverged"):
        command("train", tmp_path, "train.steps=12", "optim.lr=1e12", "optim.rewarm_steps=1")
    assert results(run(shards, tmp_path)) == finished
    assert not RunFolder(tmp_path).about()["failure"] and load_recipe(tmp_path).train.steps == 6


def test_what_a_run_derived_does_not_pass_to_another_made_from_its_recipe(shards, tmp_path):
    parent = run(shards, tmp_path / "parent", {"checkpoint.every": 2, "checkpoint.keep": None})
    early, late = (parent / f"checkpoints/step-0000000{step}" for step in (2, 4))
    going_on = {"train.init_with": "progress", "train.batch_size": 3}
    first = run(shards, tmp_path / "first", going_on | {"train.init_from": early})
    command("train", first, f"train.init_from={late}", f"run.dir={tmp_path / 'second'}")
    assert_same_run(tmp_path / "second", run(shards, tmp_path / "typed", going_on | {"train.init_from": late}))

    lora = f"train.init_from={parent}", f"data.paths={shards}", "data.dtype=uint16", "adapt.method=lora"
    command("train", "adapt-small", *lora, "data.seq_len=18", "train.steps=1", f"run.dir={tmp_path / 'lora'}")
    full = load_recipe(tmp_path / "lora", ["adapt.method=full", "run.dir=other"])
    assert full.optim.lr == full.adapt.method_lr["full"] != full.adapt.method_lr["lora"]
