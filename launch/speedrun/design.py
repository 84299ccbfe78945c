"""The sizes that a speedrun chooses among, and what fits a budget."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...analysis.experiments.scaling import fit_optimum

#: Rungs of the ladder. The first is the baseline.
ARMS = ("plain-equal-compute", "plain-routes", "ncp")
#: A budget can feed a size if each of its blocks' parameters gets this many tokens, as in Chinchilla.
TOKENS_A_PARAMETER = 20
#: Up to here, repeated text is nearly as good as new (Muennighoff et al., arXiv 2305.16264).
MOST_EPOCHS = 4
#: A run of the search for a learning rate is this share of a main run.
SEARCH_SHARE = 0.25
#: Learning rates are the size's own times a power of 2. The search begins with these, and goes on where an end is best.
FIRST_POWERS, MOST_POWER = (-1, 0, 1), 3
#: The best learning rate falls with this power of a run's length (Bjorck et al., arXiv 2409.19913).
LENGTH_EXPONENT = 0.32
FEWEST_STEPS, FEWEST_SEEDS, MOST_SEEDS, VALIDATIONS = 40, 2, 10, 20


class Size(NamedTuple):
    width: int
    #: Of the encoder and of the decoder. The concept stack has half as many, as in the paper.
    layers: int
    seq_len: int
    #: Of the tokenizer that is trained for it, unless the data comes as shards.
    vocab_size: int

    @property
    def ffn_width(self) -> int:
        return -(-self.width // 3) * 8 if self.width < 256 else -(-self.width // 24) * 64

    @property
    def block_parameters(self) -> int:
        return (2 * self.layers + self.layers // 2) * self.width * (4 * self.width + 3 * self.ffn_width)

    @property
    def batch_size(self) -> int:
        """As the learning rate, by the rules of Ai2's model ladder that ncp-190m names, with half their batch."""
        tokens = 80 * 2048 * (self.block_parameters / 108e6) ** (2 / 3)
        return max(round(tokens / self.seq_len / 8), 1) * 8

    @property
    def tokens_a_step(self) -> int:
        return self.batch_size * self.seq_len

    def lr(self, power: int) -> float:
        return float(f"{2**power * 0.0047 * (self.block_parameters / 108e6) ** (-1 / 3):.2g}")

    def settings(self) -> dict[str, Any]:
        heads = self.width // next(size for size in (64, 32, 16) if self.width % size == 0 and self.width >= 2 * size)
        model = {"width": self.width, "heads": heads, "ffn_width": self.ffn_width, "window": None}
        model |= {"encoder_layers": self.layers, "concept_layers": self.layers // 2, "decoder_layers": self.layers}
        model |= {"segments": self.width // (16 if self.width < 256 else 128), "codes": 32 if self.width < 256 else 128}
        return {
            "model": model,
            "data": {"seq_len": self.seq_len},
            "train": {"batch_size": self.batch_size, "micro_batch_size": "auto"},
            "optim": {"lr": self.lr(0), "spike_sigmas": 6},
            "checkpoint": {"every": None, "every_minutes": 5, "keep": 1},
            "log": {"probe_every": None, "attention_every": None},
        }


SIZES = [
    *(Size(width, 2, 128, 1024) for width in (32, 48, 64, 80, 96)),
    *(Size(width, 4, 256, 4096) for width in (96, 128, 192)),
    *(Size(width, 4, 1024, 16_384) for width in (256, 384, 512)),
    *(Size(width, layers, 2048, 32_768) for width, layers in ((512, 6), (640, 6), (768, 6), (896, 8), (1024, 8))),
    *(Size(width, layers, 2048, 32_768) for width, layers in ((1280, 8), (1536, 10), (2048, 12))),
]


def held_out_windows(size: Size, steps: int) -> int:
    """All the validations of a run then take about 5% of its time."""
    return min(max(steps * size.batch_size * 3 // (20 * VALIDATIONS), 16), 1024)


@dataclass
class Speed:
    """What a run takes, with all the workers busy."""

    #: By arm.
    step_seconds: dict[str, float]
    #: Starting, compiling and saving.
    fixed_seconds: float

    def run_seconds(self, arm: str, size: Size, steps: int, validations: int, windows: int) -> float:
        # A forward pass is a third of a step, and the probes at the end are up to four more validations.
        passes = validations + {"plain-routes": 1, "ncp": 4}.get(arm, 0)
        return self.fixed_seconds + self.step_seconds[arm] * (steps + passes * windows / size.batch_size / 3)


def finish_time(durations: Iterable[float], workers: int, busy: Sequence[float] = ()) -> float:
    """When the last of these runs ends, if each goes to the first worker that is free."""
    free = sorted([*busy, *[0.0] * (workers - len(busy))])
    for duration in durations:
        heapq.heapreplace(free, free[0] + duration)
    return max(free)


def fits_another_seed(
    durations: Iterable[float], workers: int, busy: Sequence[float], left: float, budget: float
) -> bool:
    """If the end is then nearer to the budget than without it, and no more than a tenth of the budget late."""
    without, with_it = finish_time([], workers, busy), finish_time(durations, workers, busy)
    return with_it <= left + min(budget / 10, max(left - without, 0))


def seeds_for(workers: int) -> int:
    """The fewest, from three on, that leave no worker idle for long."""

    def is_full(seeds: int) -> bool:
        runs = len(ARMS) * seeds
        return runs / (-(-runs // workers) * workers) > 0.92

    return next(filter(is_full, range(3, MOST_SEEDS + 1)), 3)


def main_seconds(size: Size, speed: Speed, workers: int, seeds: int, steps: int) -> float:
    windows = held_out_windows(size, steps)
    return finish_time([speed.run_seconds(arm, size, steps, VALIDATIONS, windows) for arm in ARMS] * seeds, workers)


def search_steps(steps: int) -> int:
    return max(round(steps * SEARCH_SHARE), 1)


def around_the_best(losses: Mapping[float, float]) -> list[float]:
    """The best rate and its neighbours, from the search's losses by rate. Those that diverged are left out."""
    rates = sorted(losses)
    best = rates.index(min(rates, key=losses.__getitem__))
    return [rate for rate in rates[max(best - 1, 0) : best + 2] if math.isfinite(losses[rate])]


def rate_for_main_runs(losses: Mapping[float, float], times_as_long: float) -> float:
    """From the search's losses by rate.

    The best rate as it was tried is too high for a longer run, and a near tie would put the arms a factor of 2 apart.
    So this takes the vertex of a parabola through it and its neighbours, and lowers that for the length.
    """
    near = around_the_best(losses)
    vertex = fit_optimum(0, near, [losses[rate] for rate in near]).parameters
    return float(f"{vertex * times_as_long**-LENGTH_EXPONENT:.2g}")


def search_seconds(size: Size, speed: Speed, workers: int, steps: int) -> float:
    """The first rates, and one more for each arm."""
    short, windows = search_steps(steps), held_out_windows(size, steps)
    each = [speed.run_seconds(arm, size, short, 1, windows) for arm in ARMS]
    return finish_time(each * len(FIRST_POWERS), workers) + finish_time(each, workers)


def steps_within(seconds: float, size: Size, speed: Speed, workers: int, seeds: int, with_search: bool) -> int:
    """The most steps of a main run; 0 if none fit."""

    def is_too_long(steps: int) -> bool:
        search = search_seconds(size, speed, workers, steps) if with_search else 0
        return search + main_seconds(size, speed, workers, seeds, steps) > seconds

    return bisect_left(range(1, 10**9), True, key=is_too_long)
