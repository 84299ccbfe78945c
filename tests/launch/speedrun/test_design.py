import math
import random

import pytest

from ncp.errors import InputError
from ncp.launch.speedrun import design, plan
from ncp.launch.speedrun.design import ARMS, SIZES, Speed
from ncp.launch.speedrun.machine import Machine, measure, step_flops
from ncp.model import ModelConfig
from ncp.model.weights import parameter_shapes


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_each_size_is_a_model_with_the_parameters_that_it_claims(size):
    shapes = parameter_shapes(ModelConfig(size.vocab_size, **size.settings()["model"]))
    matrices = [shape for name, shape in shapes.items() if ".blocks." in name and len(shape) == 2]
    assert sum(height * width for height, width in matrices) == size.block_parameters
    assert size.block_parameters > max((each.block_parameters for each in SIZES[: SIZES.index(size)]), default=0)


@pytest.mark.parametrize("seed", range(20))
def test_the_main_runs_get_the_best_rate_for_their_length_wherever_it_lies_between_those_tried(seed):
    chance = random.Random(seed)
    best, times = chance.uniform(0.012, 0.05), chance.uniform(3, 6)
    losses = {rate: 3 + 0.05 * math.log(rate / best) ** 2 for rate in (0.005, 0.01, 0.02, 0.04, 0.08)}
    assert design.rate_for_main_runs(losses, times) == pytest.approx(best / times**0.32, rel=0.05)


def test_a_near_tie_in_the_search_does_not_set_two_arms_apart():
    one, other = ({0.01: 3.12, 0.02: 3.08, 0.04: 3.08 + lead, 0.08: 3.12} for lead in (0.001, -0.001))
    assert design.rate_for_main_runs(one, 4) == design.rate_for_main_runs(other, 4) == 0.018


@pytest.mark.parametrize(
    "losses", [{0.01: 3.2, 0.02: 3.1, 0.04: math.inf}, {0.02: 3.1, 0.04: 3.2, 0.08: 3.25}, {0.02: 3.1, 0.04: math.inf}]
)
def test_a_best_rate_at_an_end_or_beside_a_divergence_is_taken_as_it_is(losses):
    assert design.rate_for_main_runs(losses, 1) == 0.02


def test_runs_go_to_the_first_free_worker():
    assert design.finish_time([5, 3, 4, 1], 2) == 7
    assert design.finish_time([2, 2], 3, busy=[6]) == 6
    assert [design.seeds_for(workers) for workers in (1, 2, 4, 8)] == [3, 4, 4, 5]


@pytest.mark.parametrize("seed", range(40))
def test_the_main_runs_end_within_a_tenth_of_the_budget_at_speeds_a_little_off(seed):
    chance, size, budget = random.Random(seed), SIZES[3], 7200
    workers, left = chance.choice([1, 2, 4, 8, 12]), 0.75 * budget
    speed = Speed(dict(zip(ARMS, (0.1, 0.105, 0.12), strict=True)), chance.uniform(3, 60))
    steps = design.steps_within(left, size, speed, workers, design.seeds_for(workers), with_search=False)
    off, windows = chance.uniform(0.93, 1.07), design.held_out_windows(size, steps)
    durations = [off * speed.run_seconds(arm, size, steps, design.VALIDATIONS, windows) for arm in ARMS]
    free = [0.0] * workers
    for number in range(design.MOST_SEEDS):
        now = min(free)
        busy = [each - now for each in free if each > now]
        if number >= 2 and not design.fits_another_seed(durations, workers, busy, left - now, budget):
            break
        for duration in durations:
            free[free.index(min(free))] += duration
    assert abs(max(free) - left) <= 0.1 * budget


def machine_of(flops_per_s, monkeypatch, most_width=10_000):
    def measured(machine, size, vocab_size, overrides):
        if size.width > most_width:
            raise InputError("CUDA out of memory")
        return Speed(dict.fromkeys(ARMS, step_flops(size, vocab_size) / flops_per_s), 5)

    monkeypatch.setattr(plan, "measure", measured)
    return Machine("one", [{"OMP_NUM_THREADS": "16"}], 1e13, True)


def test_it_takes_the_largest_size_that_the_budget_can_feed(monkeypatch):
    machine, widths = machine_of(3e14, monkeypatch), []
    for hours in 1, 30:
        size, _, steps = plan.choose_size(machine, 3600 * hours, 32_768, [], lambda _: None)
        larger = SIZES[SIZES.index(size) + 1]
        flops = steps * step_flops(size, 32_768)
        assert steps * size.tokens_a_step >= 20 * size.block_parameters
        assert flops / step_flops(larger, 32_768) * larger.tokens_a_step < 20 * larger.block_parameters
        assert 0.85 < 12 * flops / 3e14 / (3600 * hours) < 1  # nine main runs, and twelve of a quarter
        widths.append(size.width)
    assert widths[0] < widths[1]


def test_it_takes_a_size_that_fits_the_memory_and_refuses_a_budget_that_fits_none(monkeypatch):
    machine = machine_of(3e14, monkeypatch, most_width=256)
    assert plan.choose_size(machine, 1e5, 32_768, [], lambda _: None)[0].width == 256
    with pytest.raises(InputError, match=r"needs about --hours 0\.04"):
        plan.choose_size(machine, 30, 32_768, [], lambda _: None)


@pytest.mark.slow
def test_a_measurement_trains_on_every_worker_and_names_what_fails():
    machine = Machine("two", [{"OMP_NUM_THREADS": "1"}] * 2, 1e10, False)
    assert all(each > 0 for each in measure(machine, SIZES[0], 300, []).step_seconds.values())
    with pytest.raises(InputError, match=r"to measure this machine failed: train\.float8 needs"):
        measure(machine, SIZES[0], 300, ["train.float8=true", "model.head_dim=6"])
