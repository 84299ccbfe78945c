"""The whole recipe: the sections that decide a run, and the one that says where it runs."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..settings import MOST_RANKS, at_least, at_most, positive, require
from ..train.eval_config import Scorer
from ..train.recipe import TrainRecipe
from .slurm.options import GPU_OPTIONS, Options, gpu_requests, number, parse, seconds, share

#: Slurm holds the lead of a warning in 16 bits.
MOST_WARNING_SECONDS = 2**16 - 1
#: These limits are far above any real run. They stop a slip of the keys before it exhausts the memory.
MOST_TOKENS, MOST_STEPS, MOST_SIZE = 10**15, 10**9, 2**24
#: Where some settings came from, and the settings.
Layer = tuple[str, dict[str, Any]]


@dataclass
class LaunchConfig:
    #: Ranks on each node; null means one for each GPU, or `cpu_nproc` where there is none.
    nproc: int | None = None
    #: Ranks on a machine without GPUs, when `nproc` is null.
    cpu_nproc: int = 1
    #: Nodes of a Slurm job. This key and those below are for `ncp submit`.
    nodes: int = 1
    #: GPUs on each node, or 0 for none; null means `nproc`, or else 8.
    gpus: int | None = None
    #: The cluster's name for the kind of GPU, such as `h100`; null means any.
    gpu_type: str | None = None
    #: CPUs for each rank; null means 4 with GPUs and 1 without.
    cpus_per_rank: int | None = None
    #: The partition; null means the cluster's default.
    partition: str | None = None
    #: The account to charge; null means your default.
    account: str | None = None
    #: Time limit of each attempt, as Slurm writes it (`90`, `12:00:00`, `2-00`); null means the partition's default.
    time: str | None = None
    #: Save and requeue this long before the limit; null means 10, or a quarter of a `time` under 40 minutes.
    warning_minutes: float | None = None
    #: Requeue at most this many times in a row without a new checkpoint.
    retries: int = 3
    #: Shell lines that run before the ranks start, such as `module load cuda`.
    setup: list[str] = field(default_factory=list)
    #: More options for sbatch, one an entry, such as `--mem=0`. They override the keys above.
    options: list[str] = field(default_factory=list)
    #: More options for srun, which starts the ranks, such as pyxis's `--container-image=IMAGE`.
    srun_options: list[str] = field(default_factory=list)
    #: A command that each rank runs under, such as `apptainer exec --nv image.sif`.
    wrapper: str | None = None

    def __post_init__(self) -> None:
        given = self.sbatch_options
        tasks, tasks_a_node = number(given, "--ntasks"), number(given, "--ntasks-per-node")
        implied = share(tasks, tasks_a_node, "--ntasks") if tasks and tasks_a_node else None
        self.nodes = number(given, "--nodes") or implied or self.nodes
        require(implied in (None, self.nodes), "launch.options: --ntasks is not --nodes times --ntasks-per-node")

    @property
    def sbatch_options(self) -> Options:
        return parse(self.options, "launch.options")

    @property
    def _tasks_a_node(self) -> int | None:
        if tasks := number(self.sbatch_options, "--ntasks"):
            return share(tasks, self.nodes, "--ntasks")
        return number(self.sbatch_options, "--ntasks-per-node") or self.nproc

    @property
    def gpus_a_node(self) -> int:
        for name in GPU_OPTIONS:
            if counts := [count for _, _, count in gpu_requests(self.sbatch_options, name)]:
                return share(sum(counts), self.nodes if name == "--gpus" else 1, name)
        return (self._tasks_a_node or 8) if self.gpus is None else self.gpus

    @property
    def ranks_a_node(self) -> int:
        return self._tasks_a_node or self.gpus_a_node or self.cpu_nproc

    @property
    def cpus_a_rank(self) -> int:
        if cpus := number(self.sbatch_options, "--cpus-per-gpu"):
            return cpus * self.gpus_a_node // self.ranks_a_node
        return number(self.sbatch_options, "--cpus-per-task") or self.cpus_per_rank or (4 if self.gpus_a_node else 1)

    @property
    def limit_seconds(self) -> int | None:
        if "--time" in (given := self.sbatch_options):
            return seconds(given["--time"] or "", "--time in launch.options") or None
        return None if self.time is None else seconds(self.time, "launch.time")

    @property
    def warning_seconds(self) -> int:
        if signal := self.sbatch_options.get("--signal"):
            lead = signal.partition("@")[2]
            return int(lead) if lead.isdecimal() else 60  # Slurm's default
        if self.warning_minutes is not None:
            return round(60 * self.warning_minutes)
        return min(600, (self.limit_seconds or 2400) // 4)

    def check(self) -> None:
        at_least("launch", self, 1, "nproc", "cpu_nproc", "nodes", "cpus_per_rank")
        at_least("launch", self, 0, "gpus", "retries")
        at_most("launch", self, MOST_RANKS, "nproc", "cpu_nproc", "nodes", "gpus")
        positive("launch", self, "warning_minutes")
        require(self.limit_seconds != 0, "launch.time must be above 0")
        lead = "the lead of --signal" if "--signal" in self.sbatch_options else "launch.warning_minutes"
        require(
            self.warning_seconds < min(self.limit_seconds or MOST_WARNING_SECONDS, MOST_WARNING_SECONDS),
            f"{lead} ({self.warning_seconds / 60:g} minutes) must be below the time limit, and below 18 hours",
        )


@dataclass(frozen=True)
class Origin:
    """What a recipe was loaded from, so that its derived values can be derived again."""

    path: Path
    #: The run folder, if one was given as the recipe.
    run: Path | None
    files: list[Layer]
    overrides: list[Layer]
    #: The keys that were typed when a Slurm job was submitted.
    typed_before: list[str]
    #: The keys whose values come from a run folder that the user has not said they trust.
    untrusted: frozenset[str]
    #: The settings as they were handed to the caller.
    loaded: dict[str, Any] = field(default_factory=dict)


@dataclass
class Recipe(TrainRecipe):
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    origin: Origin | None = field(default=None, compare=False, repr=False)

    def refresh(self) -> None:
        from .recipe import apply_python_changes

        apply_python_changes(self)

    @property
    def ranks_asked_for(self) -> int:
        return self.launch.nproc or 1

    def check_ranks_before_start(self, world: int) -> None:
        """A parent that is not at hand yet may have any number of heads."""
        if (degree := self.train.context_parallel) > 1:
            from ..train.tasks import architecture_from_parent

            if (model := architecture_from_parent(self)) or not self.train.init_from:
                replace(self, model=model or self.model).check_ranks(world)
            require(world % degree == 0, f"train.context_parallel ({degree}) must divide the number of ranks ({world})")

    def check_benchmarks(self, with_data: bool, sections: Sequence[str] = ("eval", "adapt")) -> None:
        """So that a fault shows before a queue or a training, and not after it. Their data may be a download."""
        for name in sections:
            if (section := getattr(self, name)).has_benchmarks:
                from ..analysis.eval.task_loading import (
                    choose,
                    find_tasks,
                    load_tasks,
                    naming_key,
                    refuse_untrusted_files,
                )

                if with_data and self.origin:  # Loading a task runs the Python that its file names.
                    untrusted = self.origin.untrusted
                    refuse_untrusted_files(section.suites, [], f"{name}.suites" not in untrusted)
                    refuse_untrusted_files([], section.tasks, f"{name}.tasks" not in untrusted)
                check = load_tasks if with_data else find_tasks
                with redirect_stdout(sys.stderr), naming_key(f"{name}.run_code"):
                    check(choose(section.suites, section.tasks).benchmarks, None, section.run_code)

    def scorer(self, ranks: Any, tokenizer: Any, is_resumed: bool) -> Scorer | None:
        if not self.eval.has_benchmarks:
            return None
        from ..analysis.eval.during_training import Benchmarks

        return Benchmarks(self.eval, ranks, tokenizer, is_resumed)

    def check(self) -> None:
        super().check()
        self.launch.check()
        at_most("train", self.train, MOST_SIZE, "batch_size")
        at_most("data", self.data, MOST_SIZE, "seq_len")
        at_most("data.held_out", self.data.held_out, MOST_SIZE, "windows")
        at_most("optim", self.optim, MOST_SIZE, "spike_window")
        require(
            self.train.steps <= MOST_STEPS and self.train.steps * self.tokens_a_step <= MOST_TOKENS,
            f"train.steps or train.tokens asks for {self.train.steps:.3g} steps of {self.tokens_a_step:,} tokens, "
            f"and a run may have at most {MOST_STEPS:.0e} steps and {MOST_TOKENS:.0e} tokens",
        )
