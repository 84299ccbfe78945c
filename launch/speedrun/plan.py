"""What a speedrun will do, and how far it has come. It is kept in speedrun.json."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ...analysis.table import Table
from ...data.dataset import short_count
from ...errors import InputError
from ...model.config import ModelConfig
from ...model.cost import parameter_count
from . import design
from .design import ARMS, FEWEST_STEPS, SIZES, TOKENS_A_PARAMETER, Size, Speed
from .machine import Machine, measure, step_flops
from .stored import read_plan, write_plan

MOST_MEASUREMENTS = 3
#: Set aside for the report; and how many tokens a second a CPU core is taken to download and tokenize.
REPORT_SECONDS, TOKENIZED_A_SECOND = 10, 5e5
#: More text is tokenized than the first plan needs, as the main runs are planned again after the search.
SPARE_TOKENS = 1.3


@dataclass
class Plan:
    hours: float
    #: As they were given, with absolute paths. No data means FineWeb-Edu.
    data: list[str]
    overrides: list[str]
    machine: str
    size: Size
    vocab_size: int
    speed: Speed
    seeds: int
    #: Of a main run, as first planned. The search's runs follow from it.
    steps: int
    #: The most to tokenize; None if the data is shards.
    tokens_to_make: int | None
    #: Version 1 lacks this, as a CPU never compiled unasked.
    compiles_on_cpu: bool = False
    #: Of the budget, over all starts.
    spent_seconds: float = 0
    #: The wall time of each run so far, by its folder.
    run_seconds: dict[str, float] = field(default_factory=dict)
    #: These three are settled when the search ends.
    rates: dict[str, float] = field(default_factory=dict)
    main_steps: int | None = None
    main_settings: dict[str, object] = field(default_factory=dict)
    #: The budget under which it last came to its end.
    ended_at_hours: float | None = None
    #: What ended its last start.
    error: str | None = None

    @property
    def seconds_left(self) -> float:
        return 3600 * self.hours - self.spent_seconds - REPORT_SECONDS

    @property
    def parameters(self) -> int:
        return parameter_count(ModelConfig(self.vocab_size, **self.size.settings()["model"]))

    @classmethod
    def read(cls, folder: Path) -> "Plan | None":
        def build(values: dict[str, Any]) -> Plan:
            values |= {"size": Size(*values["size"]), "speed": Speed(**values["speed"])}
            return cls(**values)

        return read_plan(folder, build)

    def save(self, folder: Path) -> None:
        write_plan(folder, asdict(self))

    @property
    def disk_bytes(self) -> float:
        """A checkpoint has at most 12 bytes a parameter, and each run keeps one."""
        runs = len(ARMS) * (self.seeds + 1 + len(design.FIRST_POWERS) + 1)
        return 2 * (self.tokens_to_make or 0) + 12 * self.parameters * (runs + 1)

    def table(self, price: float | None) -> Table:
        size, steps = self.size, self.main_steps or self.steps
        layers, tokens = f"{size.layers}/{size.layers // 2}/{size.layers}", steps * size.tokens_a_step
        rates = ", ".join(f"{size.lr(power):g}" for power in design.FIRST_POWERS)
        text = (
            "shards as they are" if self.tokens_to_make is None else f"up to {short_count(self.tokens_to_make)} tokens"
        )
        rows = [
            ["machine", self.machine],
            ["model", f"width {size.width}, layers {layers}, {short_count(self.parameters)} parameters"],
            ["data", f"{', '.join(self.data) or 'FineWeb-Edu'}: {text}, in a vocabulary of {self.vocab_size:,}"],
            ["arms", ", ".join(ARMS)],
            [
                "search",
                f"learning rates {rates}, and more if an end is best; {design.search_steps(self.steps):,} steps each",
            ],
            ["main runs", f"{self.seeds} seeds an arm, of {steps:,} steps of {size.batch_size} x {size.seq_len:,}"],
            [
                "tokens a run",
                f"{short_count(tokens)}: {tokens / size.block_parameters:,.0f} for each parameter of the blocks",
            ],
            ["speed", f"{size.tokens_a_step / self.speed.step_seconds['ncp']:,.0f} tokens/s in a run of NCP"],
            ["disk", f"{self.disk_bytes / 1e9:,.2f} GB"],
        ]
        rows += [] if price is None else [["cost", f"{price * self.hours:,.2f}, at {price:g} an hour"]]
        return Table(f"A speedrun of {self.hours:g} hours", rows[0], rows[1:])


def choose_size(
    machine: Machine, seconds: float, vocab_size: int | None, overrides: Sequence[str], say: Callable[[str], None]
) -> tuple[Size, Speed, int]:
    """The largest that gets enough tokens, with its speed and steps. No `vocab_size` means text to tokenize."""
    started, workers = time.monotonic(), len(machine.workers)
    flops = {size: step_flops(size, vocab_size or size.vocab_size) for size in SIZES}
    cores = sum(int(each["OMP_NUM_THREADS"]) for each in machine.workers)
    measured: dict[Size, Speed] = {}

    def speed_of(size: Size) -> Speed:
        """From the nearest size that was measured."""
        if not measured:
            return Speed(dict.fromkeys(ARMS, flops[size] / machine.guessed_flops), 0)
        near = min(measured, key=lambda each: abs(SIZES.index(each) - SIZES.index(size)))
        step = measured[near].step_seconds["ncp"] * flops[size] / flops[near]
        return Speed(dict.fromkeys(ARMS, step), measured[near].fixed_seconds)

    def steps_of(size: Size) -> int:
        left = seconds - (time.monotonic() - started) - REPORT_SECONDS
        fitting = partial(
            design.steps_within,
            size=size,
            speed=speed_of(size),
            workers=workers,
            seeds=design.seeds_for(workers),
            with_search=True,
        )
        tokenizing = (
            0 if vocab_size else fitting(left) * size.tokens_a_step * SPARE_TOKENS / (TOKENIZED_A_SECOND * cores)
        )
        return fitting(left - min(tokenizing, left / 2))

    def best(sizes: Sequence[Size]) -> Size:
        fed = (
            each for each in sizes if steps_of(each) * each.tokens_a_step >= TOKENS_A_PARAMETER * each.block_parameters
        )
        return max(fed, key=SIZES.index, default=min(sizes, key=SIZES.index))

    possible = SIZES
    while (size := best(possible)) not in measured and len(measured) < MOST_MEASUREMENTS:
        say(f"Measuring this machine at width {size.width} with {size.layers}/{size.layers // 2}/{size.layers} layers.")
        try:
            measured[size] = measure(machine, size, vocab_size or size.vocab_size, overrides)
        except InputError as error:
            if "out of memory" not in str(error) or size == SIZES[0]:
                raise
            possible = SIZES[: SIZES.index(size)]
    size = best(list(measured))
    if (steps := steps_of(size)) < FEWEST_STEPS:
        speed, seeds = measured[size], design.seeds_for(workers)
        needed = design.search_seconds(size, speed, workers, FEWEST_STEPS)
        needed += design.main_seconds(size, speed, workers, seeds, FEWEST_STEPS) + time.monotonic() - started
        raise InputError(
            f"the smallest experiment needs about --hours {1.3 * (needed + REPORT_SECONDS) / 3600:.2g} here"
        )
    return size, measured[size], steps
