"""Carries a plan out: the search for learning rates, and the main sweep."""

import math
import sys
import time
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, median
from typing import Any

import yaml

from ...analysis.eval.task_loading import choose, load_tasks
from ...analysis.experiments.records import Run
from ...analysis.experiments.sweep_index import SPEEDRUN_STAGES, add_to_index
from ...errors import InputError
from ...files import write_whole
from ...settings import require
from ...train.datasets import dataset_of
from ...train.folder import RunFolder
from ...train.monitoring.reporting import say
from ..recipe import load_recipe
from ..status import Queue, statuses
from ..sweep import execution
from ..sweep.planner import PlannedRun, Planner
from . import design
from .design import ARMS, FEWEST_SEEDS, FEWEST_STEPS, FIRST_POWERS, MOST_POWER, MOST_SEEDS, VALIDATIONS, Speed
from .machine import Machine, recipe_text
from .plan import Plan

SEARCH, MAIN = SPEEDRUN_STAGES
#: From this width on, a model trained on FineWeb-Edu is also scored on this suite, for which each run gets this long.
BENCHMARKED_WIDTH, SUITE, EXAMPLES, SUITE_SECONDS = 512, "small", 1000, 60
#: The search widens only while it has taken less than this share of the budget.
MOST_FOR_SEARCH = 0.35
SAVE_SECONDS = 5


class Stopped(Exception):
    """Runs are unfinished, as after Ctrl-C."""


class Stages:
    def __init__(self, plan: Plan, folder: Path, shards: list[str], machine: Machine) -> None:
        self.plan, self.folder, self.shards, self.machine = plan, folder, shards, machine
        self.workers, self._ticked, self._saved = len(machine.workers), time.monotonic(), 0.0
        self._running: Collection[PlannedRun] = ()

    def tick(self, running: Collection[PlannedRun] = ()) -> None:
        """Books the time since the last call."""
        now = time.monotonic()
        for run in self._running:
            name = run.entry.folder
            self.plan.run_seconds[name] = self.plan.run_seconds.get(name, 0) + now - self._ticked
        self.plan.spent_seconds += now - self._ticked
        self._ticked, self._running = now, list(running)
        if not running or now - self._saved > SAVE_SECONDS:
            self._saved = now
            self.plan.save(self.folder)

    def _planned(self, stage: str, steps: int, settings: dict[str, Any], **axes: Any) -> list[PlannedRun]:
        """Each stage is an ordinary sweep, whose file stays in the folder."""
        fixed = {"train.steps": steps, "optim.warmup_steps": steps // 20}
        sweep = {"recipes": self._recipe_file().name, "set": fixed | settings, "rungs": list(ARMS), **axes}
        write_whole(file := self.folder / f"{stage}.yaml", yaml.safe_dump(sweep, sort_keys=False))
        overrides = [each for each in self.plan.overrides if stage == MAIN or not each.startswith(("eval.", "log."))]
        planner = Planner(str(file), [*overrides, f"run.dir={self.folder / stage}"])
        runs = planner.runs()
        for run in runs:
            execution.refuse_changed(run, planner.shards(run.recipe))
        return runs

    def _train(
        self, stage: str, runs: list[PlannedRun], admits: Callable[[PlannedRun], bool] = lambda run: True
    ) -> None:
        def admitted(run: PlannedRun) -> bool:
            if is_admitted := admits(run):
                add_to_index(self.folder / stage, [run.entry])
            return is_admitted

        left = execution.run_on(
            [run for run in runs if not execution.has_ended(run)], self.machine.workers, admitted, self.tick
        )
        self.tick()
        for each in statuses([str(run.recipe.run.dir) for run in left if _has_begun(run)], Queue()):
            require(not each.error, f"{each.path} failed: {each.error}. The same command tries it again")
        if left:
            raise Stopped

    def search(self) -> None:
        plan, size, powers = self.plan, self.plan.size, range(-MOST_POWER, MOST_POWER + 1)
        steps = min(design.search_steps(plan.steps), design.search_steps(self._most_steps()))
        settings = {"data.held_out.windows": design.held_out_windows(size, plan.steps), "log.validate_every": None}
        runs = self._planned(SEARCH, steps, settings, grid={"optim.lr": list(map(size.lr, powers))}, seeds=[0])
        by_power = {arm: dict(zip(powers, (run for run in runs if run.entry.rung == arm), strict=True)) for arm in ARMS}
        wanted = [by_power[arm][power] for power in FIRST_POWERS for arm in ARMS]
        add_to_index(self.folder / SEARCH, [run.entry for run in wanted])
        say(f"Searching for each arm's learning rate. To follow it: ncp status {self.folder}")
        while True:
            self._train(SEARCH, wanted)
            losses = {
                arm: {
                    power: final_loss(Run(Path(str(run.recipe.run.dir))))
                    for power, run in each.items()
                    if execution.has_ended(run)
                }
                for arm, each in by_power.items()
            }
            best = {arm: min(found, key=found.__getitem__) for arm, found in losses.items()}
            beside = ((arm, best[arm] + side) for arm in ARMS for side in (-1, 1))
            wanted = [by_power[arm][power] for arm, power in beside if power in powers and power not in losses[arm]]
            if not wanted or plan.spent_seconds > MOST_FOR_SEARCH * 3600 * plan.hours:
                break
        for arm in ARMS:
            require(math.isfinite(losses[arm][best[arm]]), f"{arm} diverged at every learning rate")
        main_steps = self._plan_main([run for run in runs if execution.is_finished(run)])
        for arm in ARMS:
            by_rate = {size.lr(power): loss for power, loss in losses[arm].items()}
            plan.rates[arm] = design.rate_for_main_runs(by_rate, main_steps / steps)
        plan.main_steps = main_steps  # last, as it tells a resume that the search is over
        self.tick()

    def _recipe_file(self) -> Path:
        text = recipe_text(self.machine, self.plan.size, self.plan.compiles_on_cpu, self.shards)
        write_whole(path := self.folder / "model.yaml", text)
        return path

    def _most_steps(self) -> int:
        rows = dataset_of(load_recipe(self._recipe_file(), self.plan.overrides)).rows
        steps = design.MOST_EPOCHS * rows // self.plan.size.batch_size
        tokens = FEWEST_STEPS * self.plan.size.tokens_a_step // design.MOST_EPOCHS
        require(steps >= FEWEST_STEPS, f"the data is too small: this model needs at least {tokens:,} tokens")
        return steps

    def _plan_main(self, searched: list[PlannedRun]) -> int:
        """With the speeds that the search has shown, for the time that is left. Returns the steps of a run."""
        plan, size = self.plan, self.plan.size
        step_seconds = {arm: fmean(_step_seconds(run) for run in searched if run.entry.rung == arm) for arm in ARMS}
        bare = Speed(step_seconds, 0)
        fixed = median(
            plan.run_seconds.get(run.entry.folder, 0)
            - bare.run_seconds(str(run.entry.rung), size, run.recipe.train.steps, 1, run.recipe.data.held_out.windows)
            for run in searched
        )
        benchmarks = self._benchmarks()
        plan.speed = Speed(step_seconds, max(fixed, 0) + SUITE_SECONDS * bool(benchmarks))
        self.tick()
        steps = design.steps_within(plan.seconds_left, size, plan.speed, self.workers, plan.seeds, with_search=False)
        steps = max(min(steps, self._most_steps()), FEWEST_STEPS)
        plan.main_settings = benchmarks | {
            "data.held_out.windows": design.held_out_windows(size, steps),
            "log.validate_every": -(-steps // VALIDATIONS),
            "log.every": max(steps // 200, 2),
        }
        return steps

    def _benchmarks(self) -> dict[str, object]:
        """Only where the user has already asked for the Hub."""
        if self.plan.data or self.plan.size.width < BENCHMARKED_WIDTH:
            return {}
        try:
            with redirect_stdout(sys.stderr):
                load_tasks(choose([SUITE], []).benchmarks)
        except InputError as error:
            say(f"It goes on without benchmarks: {error}")
            return {}
        return {"eval.suites": [SUITE], "eval.limit": EXAMPLES}

    def main(self) -> None:
        plan = self.plan
        assert plan.main_steps is not None
        rates = {arm: {"optim.lr": rate} for arm, rate in plan.rates.items()}
        runs = self._planned(
            MAIN, plan.main_steps, plan.main_settings, set_for=rates, seeds=[*range(1, MOST_SEEDS + 1)]
        )
        chosen = {run.recipe.run.seed: True for run in runs if _has_begun(run) or run.recipe.run.seed <= FEWEST_SEEDS}
        add_to_index(self.folder / MAIN, [run.entry for run in runs if run.recipe.run.seed in chosen])

        def admits(run: PlannedRun) -> bool:
            seed = run.recipe.run.seed
            if seed not in chosen:
                expected = {arm: self._expected_seconds(arm, runs) for arm in ARMS}
                busy = [
                    max(expected[str(each.entry.rung)] - plan.run_seconds.get(each.entry.folder, 0), 0)
                    for each in self._running
                ]
                times = expected.values(), self.workers, busy, plan.seconds_left, 3600 * plan.hours
                chosen[seed] = all(chosen.values()) and design.fits_another_seed(*times)
            return chosen[seed]

        say(
            f"Training {plan.main_steps:,} steps a run, at "
            + ", ".join(f"{rate:g} for {arm}" for arm, rate in plan.rates.items())
            + "."
        )
        self._train(MAIN, runs, admits)
        plan.ended_at_hours = plan.hours
        self.tick()

    def _expected_seconds(self, arm: str, runs: list[PlannedRun]) -> float:
        plan = self.plan
        done = [
            plan.run_seconds.get(run.entry.folder)
            for run in runs
            if run.entry.rung == arm and execution.is_finished(run)
        ]
        if known := [each for each in done if each]:
            return median(known)
        steps = plan.main_steps or 0
        return plan.speed.run_seconds(arm, plan.size, steps, VALIDATIONS, design.held_out_windows(plan.size, steps))


def _has_begun(run: PlannedRun) -> bool:
    return Path(str(run.recipe.run.dir)).exists()


def final_loss(run: Run) -> float:
    """Infinity for a run that diverged."""
    return math.inf if run.final_loss is None else run.final_loss


def _step_seconds(run: PlannedRun) -> float:
    """Without the first rows, which compile."""
    folder = RunFolder(str(run.recipe.run.dir))
    first, last = next(folder.iter_rows()), folder.last_row()
    if first == last:
        first = {"seconds": 0, "step": 0}
    return (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])
