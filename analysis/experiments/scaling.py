"""IsoFLOP fits: the best size at each budget, and how much compute one family of models saves over another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...extras import needed

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Optimum:
    budget: float
    parameters: float
    loss: float
    #: `smallest` or `largest` when the best size may lie beyond that end of the grid. The loss is then an upper bound.
    edge: str | None
    #: The loss as a polynomial in ln(parameters), highest power first; empty below three sizes.
    parabola: tuple[float, ...] = ()
    #: The runs' summed squared distance from it, and how many runs there are beyond the three that it takes.
    residual: float = 0.0
    spare_runs: int = 0
    #: The variance of `loss`, in units of one run's.
    leverage: float = 1.0


@dataclass(frozen=True)
class Multiplier:
    #: The baseline needs this many times the FLOPs for the same loss.
    value: float
    interval: tuple[float, float]
    #: Whether the two families have no loss in common, so that the value rests on extending their curves.
    extrapolated: bool


def t_quantile(freedom: float) -> float:
    return float(needed("scipy.special").stdtrit(freedom, (1 + CONFIDENCE) / 2))


def fit_optimum(budget: float, parameters: Sequence[float], losses: Sequence[float]) -> Optimum:
    """One entry for each run; several seeds repeat a size."""
    x, y = np.log(np.asarray(parameters, dtype=float)), np.asarray(losses, dtype=float)
    sizes = np.unique(x)
    means = np.array([y[x == size].mean() for size in sizes])
    best = int(means.argmin())
    edge = "smallest" if best == 0 else "largest" if best == len(sizes) - 1 else None
    if len(sizes) < 3:
        return Optimum(budget, math.exp(sizes[best]), float(means[best]), edge)

    centre = x.mean()
    design = np.vander(x - centre, 3)
    weights = np.linalg.lstsq(design, y, rcond=None)[0]
    a, b, c = weights.tolist()
    vertex = centre - b / (2 * a) if a > 0 else math.nan
    if sizes[0] < vertex < sizes[-1]:
        row = np.vander([vertex - centre], 3)[0]
        size, loss, leverage = vertex, row @ weights, row @ np.linalg.solve(design.T @ design, row)
    else:
        size, loss, leverage = sizes[best], means[best], 1 / np.sum(x == sizes[best])
        edge = edge or ("smallest" if means[0] < means[-1] else "largest")
    parabola = (a, float(b - 2 * a * centre), float(c - b * centre + a * centre**2))
    residual = float(np.square(design @ weights - y).sum())
    return Optimum(budget, math.exp(size), float(loss), edge, parabola, residual, len(y) - 3, float(leverage))


def size_exponent(optima: Sequence[Optimum]) -> float | None:
    """The a of: best size proportional to budget^a. Optima at an edge say nothing of it."""
    inner = np.log([(each.budget, each.parameters) for each in optima if each.edge is None])
    return float(np.polyfit(inner[:, 0], inner[:, 1], 1)[0]) if len(inner) > 1 else None


def fit_multiplier(baseline: Sequence[Optimum], other: Sequence[Optimum]) -> Multiplier | None:
    """Fits one curve, loss = E + A (m budget)^-alpha, to both families' optima, with m = 1 for the baseline.

    With two budgets its bend is unknown, and it is a line in ln(budget). None if the budgets cannot tell m.
    """
    if min(len(baseline), len(other)) < 2:
        return None
    optima, exprel = [*baseline, *other], needed("scipy.special").exprel
    x, y = np.log([each.budget for each in optima]), np.array([each.loss for each in optima])
    x -= x.mean()
    is_other = np.arange(len(optima)) >= len(baseline)
    level, slope, lift = np.linalg.lstsq(np.stack([np.ones_like(x), x, is_other], 1), y, rcond=None)[0]
    if slope >= -1e-9 or abs(lift / slope) > math.log(1e3):
        return None

    def errors(guess: np.ndarray) -> np.ndarray:
        shifted = x + guess[0] * is_other
        bend = exprel(-guess[3] * shifted) if len(guess) > 3 else 1  # this form stays finite as alpha passes 0
        return guess[1] + guess[2] * shifted * bend - y

    start = [lift / slope, level, slope, *([0.0] if min(len(baseline), len(other)) > 2 else [])]
    fit = needed("scipy.optimize").least_squares(errors, start)
    influence = np.linalg.pinv(fit.jac)[0]  # of each optimum's loss on ln(m)

    # The noise shows both in the optima's distance from the curve and in the runs' from their parabolas.
    freedom = len(optima) - len(start)
    reach = t_quantile(freedom) * math.sqrt(2 * fit.cost / freedom * np.square(influence).sum())
    if spare := sum(each.spare_runs for each in optima):
        variances = sum(each.residual for each in optima) / spare * np.array([each.leverage for each in optima])
        reach = max(reach, t_quantile(spare) * math.sqrt(np.square(influence) @ variances))
    if not abs(fit.x[0]) + reach < math.log(1e9):
        return None
    apart = y[is_other].max() < y[~is_other].min() or y[is_other].min() > y[~is_other].max()
    return Multiplier(math.exp(fit.x[0]), (math.exp(fit.x[0] - reach), math.exp(fit.x[0] + reach)), bool(apart))
