import math

import pytest
import torch
import workers
from models import SMALL, lively_model
from runs import on_ranks

from ncp.model import ModelConfig
from ncp.model.weights import parameter_shapes
from ncp.train.config import OptimConfig, TrainConfig
from ncp.train.optim import muon
from ncp.train.optim.guard import StepGuard
from ncp.train.optim.schedule import lr_factor
from ncp.train.recipe import TrainRecipe


def newton_schulz(matrix):
    """By singular values: each step maps s to a s + b s^3 + c s^5."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


def random_gradients(model, steps):
    generator = torch.Generator().manual_seed(0)
    return [{n: torch.randn(p.shape, generator=generator) for n, p in model.named_parameters()} for _ in range(steps)]


def reference_steps(model, config, grads_by_step):
    named = dict(model.named_parameters())
    matrices = {n: p for n, p in named.items() if config.name == "muon" and "blocks" in n and p.ndim == 2}
    rest = [p for n, p in named.items() if n not in matrices and n != "embed.weight"]
    groups = [{"params": rest}, {"params": [model.embed.weight], "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, config.lr, (0.9, 0.95), 1e-8, config.weight_decay)
    momenta = {name: torch.zeros_like(each) for name, each in matrices.items()}
    rate, decay = config.muon_lr or config.lr, config.muon_weight_decay or config.weight_decay
    for grads in grads_by_step:
        for name, parameter in named.items():
            parameter.grad = grads[name].clone()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip)
        adamw.step()
        for name, matrix in matrices.items():
            momenta[name] = config.muon_momentum * momenta[name] + matrix.grad
            ahead = matrix.grad + config.muon_momentum * momenta[name] if config.muon_nesterov else momenta[name]
            matrix.data = matrix.data * (1 - rate * decay) - rate * 0.2 * max(matrix.shape) ** 0.5 * newton_schulz(
                ahead
            )
    return model.state_dict(), len(matrices)


@pytest.mark.parametrize(
    ("world", "shard_size", "changes"),
    [
        (1, None, {}),
        (3, None, {"muon_nesterov": False, "muon_momentum": 0.9, "muon_lr": 0.05, "muon_weight_decay": 0.02}),
        (4, 2, {}),
        (2, None, {"name": "adamw"}),
    ],
)
def test_matches_an_unsharded_reference_and_skips_non_finite_steps(world, shard_size, changes):
    model, config = lively_model(), OptimConfig(lr=0.01, **changes)
    sound, spoilt = random_gradients(model, 3), random_gradients(model, 2)
    spoilt[0]["encoder.blocks.0.attention.key.weight"][-1, 0] = torch.nan
    spoilt[1]["head.weight"][0, 0] = torch.inf
    steps = [spoilt[0], sound[0], spoilt[1], *sound[1:]]
    found = on_ranks(world, workers.optimise, SMALL, model.state_dict(), config, steps, shard_size)
    expected, matrices = reference_steps(model, config, sound)
    for weights, _ in found:
        torch.testing.assert_close(weights, expected, atol=2e-5, rtol=0)
    assert sum(count for _, count in found[:shard_size]) == matrices * len(steps)


def test_is_the_update_of_pytorchs_muon():
    grad = torch.randn(48, 20, generator=torch.Generator().manual_seed(0))
    weight = torch.zeros(48, 20, requires_grad=True)
    weight.grad = grad
    torch.optim.Muon([weight], lr=1.0, adjust_lr_fn="match_rms_adamw").step()
    ours = -0.2 * 48**0.5 * muon.orthogonalise(grad[None])[0]
    assert (ours - weight).norm() < 0.05 * weight.norm()  # theirs is in bf16


@pytest.mark.parametrize(
    ("shapes", "scratch"),
    [([(2, 5)], 100), ([(7, 4), (1, 6), (4, 7), (7, 4), (2, 2), (7, 4), (7, 4), (7, 4)], 60)],
)
def test_fewer_rows_or_matrices_than_ranks(shapes, scratch):
    generator = torch.Generator().manual_seed(0)
    matrices = [torch.randn(shape, generator=generator) for shape in shapes]
    by_rank = on_ranks(3, workers.orthogonalise, matrices, scratch)
    for matrix, *parts in zip(matrices, *by_rank, strict=True):
        size = 0.2 * max(matrix.shape) ** 0.5
        torch.testing.assert_close(torch.cat(parts) / size, newton_schulz(matrix), atol=1e-4, rtol=0)


@pytest.mark.parametrize("ranks", [1, 8, 64, 512])
def test_dealing_is_complete_even_and_bounded(ranks):
    named = parameter_shapes(ModelConfig(vocab_size=8))
    shapes = [shape for name, shape in named.items() if "blocks" in name and len(shape) == 2]
    rounds = list(muon.deal(shapes, ranks))
    assert sorted(i for hands in rounds for hand in hands for i in hand) == list(range(280))
    assert max(sum(math.prod(shapes[i]) for i in hand) for hands in rounds for hand in hands) <= muon.SCRATCH_VALUES
    assert max(sum(len(hands[rank]) for hands in rounds) for rank in range(ranks)) == math.ceil(280 / ranks)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {1: 0.1, 10: 1, 60: 0.55, 35: 0.1 + 0.45 * (1 + 0.5**0.5), 110: 0.1}),
        ({"schedule": "linear", "final_lr_fraction": 0}, {5: 0.5, 35: 0.75, 110: 0}),
        ({"schedule": "wsd"}, {11: 1, 88: 1, 99: 0.55, 110: 0.1}),
        ({"schedule_steps": 210}, {110: 0.55}),
        ({"schedule_steps": 50}, {50: 0.1, 110: 0.1}),
    ],
)
def test_schedules(changes, expected):
    recipe = TrainRecipe(train=TrainConfig(steps=110), optim=OptimConfig(warmup_steps=10, **changes))
    assert {step: lr_factor(recipe, step) for step in expected} == pytest.approx(expected)


def test_a_second_warm_up_climbs_back_to_the_schedule():
    recipe = TrainRecipe(train=TrainConfig(steps=110, start_step=50), optim=OptimConfig(warmup_steps=10))
    plain = {step: lr_factor(recipe, step) for step in (51, 60, 70, 90)}
    recipe.optim.rewarm_steps = 20
    assert [lr_factor(recipe, step) / plain[step] for step in plain] == pytest.approx([0.05, 0.5, 1, 1])


def test_spikes_are_skipped_and_a_lasting_shift_is_not():
    config, cpu = OptimConfig(spike_sigmas=6, spike_window=16), torch.device("cpu")

    def verdicts(guard, losses, norm=1.0):
        return [bool(guard.accepts(torch.tensor(loss), torch.tensor(norm))) for loss in losses]

    guard = StepGuard(config, cpu)
    assert all(verdicts(guard, [3.0, 3.1] * 10))
    restored = StepGuard(config, cpu)
    restored.restore(guard.state())
    assert verdicts(guard, [3.0], norm=50.0) == [False]
    assert verdicts(restored, [math.nan, 9.0, 9.0, 9.0]) == [False, False, True, True]
    assert restored.state()["skipped"] == 2
    assert all(verdicts(StepGuard(OptimConfig(), cpu), [3.0, 3.1] * 100 + [90.0]))
