"""What a recipe leaves to the machine: precision, micro-batches and kernels."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from runs import assert_same_run, ncp, overrides, results, run, saved_state

from ncp.errors import InputError
from ncp.launch.recipe import load_recipe
from ncp.model.storage.checkpoint import Checkpoint, checkpoints_in
from ncp.train.distributed import compute_weights, sharding, tuning
from ncp.train.distributed.fitting import best_micro_batch
from ncp.train.distributed.layout import Layout
from ncp.train.distributed.memory import GIB, memory_by_part, total
from ncp.train.distributed.tuning import compiling_pays, precision_for
from ncp.train.optim import optimizer

CPU = torch.device("cpu")


@pytest.fixture
def bf16_instructions(monkeypatch):
    """Sets whether the CPU seems to have them. Any width then counts as wide enough."""
    monkeypatch.setattr(tuning, "CPU_BF16_WIDTH", 1)
    monkeypatch.setattr(optimizer, "cpu_has_bf16", lambda: False)
    return lambda present: monkeypatch.setattr(tuning, "cpu_has_bf16", lambda: present)


def recorded(run_dir):
    return Checkpoint(max(checkpoints_in(run_dir / "checkpoints").values())).manifest.precision


@pytest.mark.parametrize(
    ("flags", "settings", "expected"),
    [
        ({"avx512_bf16": True}, ["model.width=256"], "bf16"),
        ({"amx_bf16": True}, ["model.width=1024"], "bf16"),
        ({"amx_bf16": True}, ["model.width=64"], "float32"),
        ({"avx512_bf16": True}, ["model.width=128"], "float32"),
        ({"avx512_bf16": True}, ["model.width=128", "train.compile=true"], "bf16"),
        ({"avx512_f": True, "avx512_bf16": False}, ["model.width=1024"], "float32"),
        ({"amx_bf16": True}, ["model.width=256", "train.precision=float32"], "float32"),
        ({}, ["train.precision=bf16"], "bf16"),
    ],
)
def test_a_cpus_precision_follows_its_instructions_and_the_width(flags, settings, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert precision_for(load_recipe("tiny", settings), CPU) == expected


@pytest.mark.parametrize(("began_with_bf16", "precision"), [(True, "bf16"), (False, "float32")])
def test_a_run_resumes_as_it_began_on_another_cpu(began_with_bf16, precision, bf16_instructions, shards, tmp_path):
    bf16_instructions(began_with_bf16)
    run(shards, tmp_path / "moved", {"train.stop_at": 3})
    bf16_instructions(not began_with_bf16)
    assert recorded(run(shards, tmp_path / "moved")) == {"cpu": precision}
    assert_same_run(tmp_path / "moved", run(shards, tmp_path / "told", {"train.precision": precision}))


def test_a_run_that_recorded_no_precision_goes_on_in_float32(bf16_instructions):
    bf16_instructions(True)
    stored = Checkpoint(Path(__file__).parents[2] / "stored/two-ranks/format-1/checkpoints/step-00000003").manifest
    recipe = load_recipe("tiny")
    assert precision_for(recipe, CPU, stored) == "float32"
    assert precision_for(recipe, CPU, replace(stored, precision={"cuda": "float32"})) == "bf16"


def test_one_rank_in_bf16_is_the_same_run_with_and_without_fsdp(shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compute_weights, "BUCKET_VALUES", 1000)
    settings = {"train.precision": "bf16", "train.micro_batch_size": 2, "log.attention_every": 3, "optim.clip": None}
    sharded, whole = (run(shards, tmp_path / str(n), settings | {"train.reshard": n}) for n in (True, False))
    output = capsys.readouterr().out
    assert "FSDP2 on 1 cpu" in output and "unsharded on 1 cpu" in output
    torch.testing.assert_close(saved_state(whole), saved_state(sharded), atol=0, rtol=0)
    assert results(whole) == results(sharded)


@pytest.mark.parametrize(("text", "value"), [("4", 4), ("auto", "auto"), ("null", None), ("${train.batch_size}", 12)])
def test_a_micro_batch_size_is_a_number_or_auto(text, value):
    assert load_recipe("tiny", [f"train.micro_batch_size={text}"]).train.micro_batch_size == value


@pytest.mark.parametrize("text", ["0", "-1", "2.5", "automatic"])
def test_other_micro_batch_sizes_are_refused(text):
    with pytest.raises(InputError, match=r"train\.micro_batch_size must be at least 1, auto or null"):
        load_recipe("tiny", [f"train.micro_batch_size={text}"])


def test_auto_on_a_cpu_takes_a_fixed_number_of_tokens(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "CPU_MICRO_BATCH_TOKENS", 2 * 18 + 1)
    auto, two = (run(shards, tmp_path / str(size), {"train.micro_batch_size": size}) for size in ("auto", 2))
    assert_same_run(auto, two)


@pytest.mark.parametrize(("gib", "world"), [(5, 1), (19, 1), (34, 8), (72, 1), (72, 8)])
def test_auto_on_a_gpu_takes_the_fewest_micro_batches_that_fit(gib, world):
    layout, share = Layout(load_recipe("ncp-190m"), world), 224 // world

    def fits(size):
        return total(memory_by_part(layout.changed(micro_batch_size=size))) <= gib * GIB

    size = best_micro_batch(layout, gib * GIB)
    assert share % size == 0 and fits(size) == (gib > 5)
    larger = next((each for each in range(size + 1, share + 1) if share % each == 0), None)
    assert larger is None or not fits(larger)


def test_torch_kernels_give_the_same_run(shards, tmp_path, capsys):
    runs = [run(shards, tmp_path / each, {"train.kernels": each}) for each in ("torch", "auto")]
    output = capsys.readouterr().out
    assert output.index("routes by PyTorch") < output.index("routes by C++")
    theirs, ours = ([row["loss/total"] for row in results(each)] for each in runs)
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_without_a_compiler_a_run_trains_and_only_compiling_is_refused(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "routes by PyTorch" in ncp("train", "tiny", *overrides(shards, tmp_path / "eager")).stdout
    refused = ncp("train", "tiny", *overrides(shards, tmp_path / "compiled", {"train.compile": True}), check=False)
    assert refused.returncode == 2 and "C++ compiler" in refused.stderr and "Traceback" not in refused.stderr


@pytest.mark.parametrize(
    ("has_bf16", "steps", "threads", "settings", "expected"),
    [
        (True, 700, 1, [], True),
        (True, 200, 1, [], True),
        (True, 200, 1, ["train.precision=float32"], False),
        (False, 200, 1, [], False),
        (False, 700, 1, [], True),
        (False, 700, 8, [], False),
        (False, 700, 1, ["train.start_step=600"], False),
        (False, 700, 1, ["model.encoder_layers=0", "model.concept_layers=0", "model.routes=none"], True),
        (True, 700, 1, ["train.kernels=torch"], False),
    ],
)
def test_a_cpu_compiles_a_run_that_is_long_enough(has_bf16, steps, threads, settings, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    shape = ["model.width=128", "data.seq_len=256", "train.batch_size=16", f"train.steps={steps}"]
    assert compiling_pays(load_recipe("tiny", [*shape, *settings]), threads) == expected


@pytest.mark.parametrize("began_long", [True, False])
def test_a_run_resumes_compiled_or_not_as_it_began(began_long, shards, tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(tuning, "cpu_can_compile", lambda: True)
    monkeypatch.setattr(sharding, "compile_and_recompute", lambda _, __, flag, **___: compiled.append(flag))
    for stop_at, is_long in (2, began_long), (4, not began_long), (None, not began_long):
        monkeypatch.setattr(tuning, "compiling_pays", lambda *_, is_long=is_long: is_long)
        run(shards, tmp_path, {"train.stop_at": stop_at})
    assert compiled == [began_long] * 3


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_a_long_run_trains_uncompiled(compiler, shards, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    said = ncp("train", "tiny", *overrides(shards, tmp_path / "run", {"train.steps": 10**6, "train.stop_at": 2}))
    assert "not compiled" in said.stdout and "Paused at step 2" in said.stdout and said.stderr == ""


@pytest.mark.slow
def test_a_long_run_is_compiled_with_inductors_checks_on_and_resumes_bit_for_bit(shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NCP_DEBUG", "1")
    long = {"train.steps": 10**6, "train.stop_at": 4, "log.validate_every": None}
    whole = run(shards, tmp_path / "whole", long)
    assert "; compiled; " in capsys.readouterr().out
    run(shards, tmp_path / "paused", long | {"train.stop_at": 2})
    assert_same_run(run(shards, tmp_path / "paused", long), whole)
    eager = run(shards, tmp_path / "eager", long | {"train.compile": False})
    theirs, ours = ([row["loss/total"] for row in results(each)] for each in (eager, whole))
    assert ours == pytest.approx(theirs, rel=1e-4)
