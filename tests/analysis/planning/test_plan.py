import json
import re
import weakref

import pytest
import torch
import torch.distributed as dist
from planned_memory import planned_and_measured, recipes
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

from ncp.analysis.planning.plan import make_plan
from ncp.errors import InputError
from ncp.launch.cli import app
from ncp.launch.recipe import load_recipe
from ncp.model import Labels
from ncp.model.weights import build_empty
from ncp.train.distributed.layout import Layout
from ncp.train.distributed.memory import memory_by_part, total
from ncp.train.distributed.ranks import Ranks
from ncp.train.distributed.sharding import local, prepare
from ncp.train.micro_batches import Split, accumulate_gradients
from ncp.train.objective import LanguageModelling, Sequences
from ncp.train.optim.optimizer import Optimizer

MEASURED = recipes(128, 128)


class PeakBytes(TorchDispatchMode):
    """Counts the fake storages that are alive, at their present sizes: FSDP frees by resizing."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.storages |= {each.untyped_storage() for each in tree_leaves(result) if isinstance(each, FakeTensor)}
        if op is torch.ops.aten.mm.default:
            self.peak = max(self.peak, sum(each.nbytes() for each in self.storages))
        return result


def plan(*overrides, gpus=8, gpu="h100", mfu=0.45, network=None):
    return make_plan(load_recipe("ncp-8.9b", overrides), gpus, gpu, mfu, network)


@pytest.mark.parametrize("name", ["NCP", "selective recomputation", "full recomputation, AdamW", "one short sequence"])
def test_memory_is_within_a_tenth_of_a_real_step(name):
    planned, measured = planned_and_measured(MEASURED[name])
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("gpus", [8, 64, 512])
def test_the_papers_recipe_fits_80_gb_cards_and_loses_little_to_muon_and_traffic(gpus):
    found = plan(gpus=gpus)
    assert found.fits and total(found.memory) < 80e9 and found.muon_share <= 0.04
    assert found.gpu_hours == pytest.approx(found.tokens * found.flops_per_token / 0.45 / 989e12 / 3600, rel=0.06)
    assert ["ncp-pretrain[flash]" in line for line in found.advice] == [True]


def test_on_an_ordinary_network_full_sharding_takes_as_long_as_its_bytes():
    full, default = (
        plan(*keys, gpus=64, network=100) for keys in (["train.shard_size=null", "train.reshard=true"], [])
    )
    # Each of 8 micro-batches gathers 8.1B block weights twice in bf16, and reduces 8.9B gradients in float32.
    assert full.step_seconds == pytest.approx(8 * (8.1e9 * 4 + 8.94e9 * 4) / 12.5e9, rel=0.05)
    assert "wait for communication" in full.advice[0] and "With train.shard_size=8 " in full.advice[1]
    assert default.communication["between replicas"] == pytest.approx(7.8e9, rel=0.01)
    assert default.step_seconds < full.step_seconds / 3


def test_traffic_counts_over_pcie_and_the_network_does_not_within_a_node():
    recipe = load_recipe("ncp-1b", ["train.micro_batch_size=1", "train.reshard=true"])
    slow, fast = (make_plan(recipe, 4, "rtx-4090", 0.45, network) for network in (1, 3200))
    assert slow.step_seconds == fast.step_seconds == pytest.approx(sum(slow.communication.values()) / 16e9, rel=0.15)
    assert any("PCIe at 16 GB/s" in line for line in slow.assumptions)


def test_the_plan_names_its_assumptions_and_what_an_ordinary_network_would_cost():
    said = CliRunner().invoke(app, ["plan", "ncp-8.9b", "--gpus", "64"]).stdout.partition("which assume:")[2]
    assert "45% of its peak" in said and "3,200 Gb/s into each node" in said
    assert f"At 100 Gb/s, a step would take {plan(gpus=64, network=100).step_seconds:.3g} s" in said


@pytest.mark.slow
def test_the_papers_recipe_completes_a_traced_step_in_the_planned_memory():
    recipe = load_recipe("ncp-8.9b", ["train.precision=bf16", "train.batch_size=8", "train.micro_batch_size=1"])
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    try:
        ranks = Ranks(torch.device("cpu"), None)
        with FakeTensorMode(allow_non_fake_inputs=True), PeakBytes() as traced:
            model = build_empty(recipe.model)
            prepare(model, ranks, recipe.train)
            optimizer = Optimizer(model, recipe.optim, ranks, torch.bfloat16)
            traced.storages |= {
                local(each).untyped_storage() for _, each in [*optimizer.parameters.items(), *optimizer.tensors()]
            }
            tokens = torch.zeros(1, recipe.data.seq_len, dtype=torch.int64)
            batch = Split([Sequences(tokens, Labels.of(tokens))], [1.0] * 4)
            objective = LanguageModelling(recipe.model, recipe.loss)
            loss, _ = accumulate_gradients(model, objective, batch, ranks)
            assert all(each.grad.shape == each.shape for each in model.parameters())
            optimizer.step(1.0, loss)
    finally:
        dist.destroy_process_group()
    assert total(memory_by_part(Layout(recipe, 8, "cpu"))) == pytest.approx(traced.peak, rel=0.1)


@pytest.mark.parametrize(
    ("overrides", "gpus"), [(["train.micro_batch_size=4"], 8), (["train.shard_size=1"], 8), ([], 1)]
)
@pytest.mark.slow
def test_the_advice_makes_a_recipe_fit(overrides, gpus):
    found = plan(*overrides, gpus=gpus)
    assert not found.fits
    more = re.search(r"on (\d+) GPUs", found.advice[0])
    assert plan(*overrides, *re.findall(r"train\.\w+=\w+", found.advice[0]), gpus=int(more[1]) if more else gpus).fits


@pytest.mark.parametrize(
    ("overrides", "gpus", "remedy"),
    [
        ([], 1, None),
        (["train.micro_batch_size=2"], 1, "set train.micro_batch_size=auto"),
        ([], 32, "raise train.batch_size, or use fewer GPUs"),
    ],
)
def test_a_host_bound_recipe_is_named_and_takes_the_hosts_time(overrides, gpus, remedy):
    found = make_plan(load_recipe("ncp-190m", overrides), gpus, "h100", 0.45)
    advice = [line for line in found.advice if "host-bound" in line]
    assert [remedy in line for line in advice] == [True] * bool(remedy)
    assert (found.step_seconds < 1.1 * found.host_seconds) == bool(remedy)


def test_narrow_shard_groups_make_muon_dear():
    found = plan("train.shard_size=8", gpus=512)
    assert found.muon_share > 0.1 and "With train.shard_size=512" in found.advice[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"gpu": "h10"}, "--gpu.*h100"), ({"mfu": 45}, "--mfu"), ({"gpus": 0}, "--gpus"), ({"network": 0}, "--network")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        plan(**options)


def test_the_command_needs_no_data():
    arguments = ["plan", "ncp-8.9b", "--gpus", "64", "--gpu", "A100"]
    assert json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["parameters"] == 8_938_363_793
    assert "It fits" in CliRunner().invoke(app, arguments).stdout


@pytest.mark.slow
def test_a_sweep_costs_the_sum_of_its_runs():
    arguments = ["plan", "ladder-gpu", "train.tokens=1e9", "model.vocab_size=8192", "--gpus", "1", "--gpu", "RTX-3060"]
    found = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    alone = make_plan(load_recipe("ncp-gpu", arguments[2:4]), 1, "rtx-3060", 0.45)
    assert [each["runs"] for each in found["groups"]] == [3, 3, 3] and found["groups"][2][
        "gpu_hours"
    ] == alone.gpu_hours
    assert found["gpu_hours"] == pytest.approx(3 * sum(each["gpu_hours"] for each in found["groups"]))
    assert f"cost {2 * found['gpu_hours']:,.2f}" in CliRunner().invoke(app, [*arguments, "--price", "2"]).stdout
