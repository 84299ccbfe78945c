"""The fits, on Chinchilla's law: loss = E + A / N^a + B / D^b, whose optimum is known in closed form."""

import numpy as np
import pytest

from ncp.analysis.experiments.scaling import fit_multiplier, fit_optimum, size_exponent

E, A, B, ALPHA, BETA = 1.69, 406.4, 410.7, 0.34, 0.28
BUDGETS = (1e18, 3e18, 1e19, 3e19)


def law(size, budget):
    return E + A / size**ALPHA + B / (budget / (6 * size)) ** BETA


def best_size(budget):
    return (ALPHA * A / (BETA * B)) ** (1 / (ALPHA + BETA)) * (budget / 6) ** (BETA / (ALPHA + BETA))


def optima(multiplier=1.0, budgets=BUDGETS, noise=0.0, chance=None):
    """Of a family for which a FLOP is worth `multiplier`. The grid is not centred on the optimum."""
    found = []
    for budget in budgets:
        sizes = best_size(budget) * 1.2 * 1.6 ** np.arange(-2, 3)
        errors = chance.normal(0, noise, len(sizes)) if noise else 0
        found.append(fit_optimum(budget, sizes, law(sizes, multiplier * budget) + errors))
    return found


def test_a_parabola_gives_back_its_vertex():
    sizes = np.array([1e6, 2e6, 5e6, 3e7])
    found = fit_optimum(1e15, sizes, 2.5 + 0.1 * np.log(sizes / 4e6) ** 2)
    assert (found.parameters, found.loss, found.edge) == (pytest.approx(4e6), pytest.approx(2.5), None)
    assert np.polyval(found.parabola, np.log(4e6 * np.e)) == pytest.approx(2.6)


def test_optima_and_their_exponent_are_those_of_the_law():
    for found in optima():
        assert found.edge is None
        assert found.parameters == pytest.approx(best_size(found.budget), rel=0.02)
        assert found.loss == pytest.approx(law(best_size(found.budget), found.budget), abs=1e-3)
    assert size_exponent(optima()) == pytest.approx(BETA / (ALPHA + BETA), abs=1e-3)


@pytest.mark.parametrize(
    ("losses", "edge", "size"),
    [
        ([3.0, 2.9, 2.85], "largest", 4),
        ([2.85, 2.9, 3.0], "smallest", 1),
        ([2.9, 3.0, 2.8], "largest", 4),  # the vertex is a maximum
        ([3.0, 2.9], "largest", 2),
        ([3.0], "smallest", 1),
    ],
)
def test_an_optimum_at_the_edge_is_marked_and_not_extrapolated(losses, edge, size):
    found = fit_optimum(1e15, [1, 2, 4][: len(losses)], losses)
    assert (found.edge, found.parameters, found.loss) == (edge, pytest.approx(size), min(losses))
    assert size_exponent([found, found]) is None


@pytest.mark.parametrize("multiplier", [0.6, 1.0, 1.74])
@pytest.mark.parametrize("budgets", [BUDGETS, BUDGETS[:2]])
def test_the_multiplier_is_the_one_put_in(multiplier, budgets):
    found = fit_multiplier(optima(budgets=budgets), optima(multiplier, budgets))
    assert found.value == pytest.approx(multiplier, rel=0.01) and not found.extrapolated


def test_the_interval_holds_the_truth_as_often_as_it_claims_and_is_not_idle():
    chance = np.random.default_rng(0)
    fits = [fit_multiplier(*(optima(each, noise=0.005, chance=chance) for each in (1, 1.74))) for _ in range(200)]
    low, high = np.array([each.interval for each in fits]).T
    assert np.mean((low < 1.74) & (high > 1.74)) >= 0.93
    assert np.median(high - low) < 2 * 4 * np.std([each.value for each in fits])


def test_families_without_a_common_loss_are_marked():
    assert fit_multiplier(optima(budgets=BUDGETS[:2]), optima(8, BUDGETS[:2])).extrapolated


def test_there_is_no_multiplier_from_one_budget_or_a_loss_that_does_not_fall():
    assert fit_multiplier(optima(budgets=BUDGETS[:1]), optima(2)) is None
    rising = [fit_optimum(budget, [1], [np.log(budget)]) for budget in BUDGETS]
    assert fit_multiplier(rising, rising) is None
