"""The sections of a recipe that every kind of run has."""

import math
from dataclasses import dataclass, field

from ..settings import NotesAssignments, at_least, one_of, positive, require


@dataclass
class RunConfig(NotesAssignments):
    #: Names the run in reports and in W&B; null means the recipe's file name.
    name: str | None = None
    #: The run folder; null means runs/NAME.
    dir: str | None = None
    #: Decides the initial weights and the order of the data.
    seed: int = 0

    def check(self) -> None:
        at_least("run", self, 0, "seed")


@dataclass
class TrainConfig(NotesAssignments):
    #: Optimiser steps in the whole run. It may be raised to extend a run.
    steps: int = 1000
    #: A budget in place of `steps`, such as 10e9: the fewest steps of `batch_size` x `data.seq_len` that hold it.
    tokens: float | None = None
    #: Save and pause after this step. The schedule is unchanged.
    stop_at: int | None = None
    #: Sequences in one step, over all ranks. It need not be a multiple of their number.
    batch_size: int = 8
    #: The most sequences that a rank takes at once: a number, `auto` (as many as fit), or null for its whole share.
    micro_batch_size: int | str | None = None
    #: Start from this model, run or checkpoint, and take its architecture and tokenizer.
    init_from: str | None = None
    #: What `init_from` gives: `weights`, also the `optimizer` state, or also its `progress` (step and token count).
    init_with: str = "weights"
    #: Run the code that `init_from` brings for parts of its own. Code that this recipe names needs no trust.
    trust_code: bool = False
    #: Steps of the schedule and of the data that count as already done.
    start_step: int = 0
    #: Sequences by which all batches lie later in the data. Null is 0, or what `init_with=progress` needs to go on.
    data_offset: int | None = None
    #: Ranges [first, last] of batches to leave out. Batch n is the one that step n reads when none is left out.
    skip_batches: list[list[int]] = field(default_factory=list)
    #: Type of the arithmetic: `bf16`, `float32`, or `auto` (bf16 where the hardware gains by it). Weights stay float32.
    precision: str = "auto"
    #: `auto` takes the fastest kernels there are; `torch` does without Triton, flash-attn and our C++.
    kernels: str = "auto"
    #: Compile each block; null means [where it pays](training.md#compilation), unless `kernels` is `torch`.
    compile: bool | None = None
    #: Activations to recompute: `none`, `selective` (the feed-forward's wide ones) or `full` (whole blocks).
    recompute: str = "none"
    #: Multiply by the blocks' matrices in [float8](long-context.md#float8). It needs the `float8` extra.
    float8: bool = False
    #: Ranks that [share each sequence](long-context.md#context-parallelism), each holding a piece of its activations.
    context_parallel: int = 1
    #: Ranks that share one copy of the model: a number, null for all, or [`auto`](training.md#sharding).
    shard_size: int | str | None = "auto"
    #: Free a block's gathered weights after use: `true`, `token_blocks` (not the concept stack), `false` or `auto`.
    reshard: bool | str = "auto"
    #: End the job when a rank makes no progress for this long.
    timeout_minutes: float = 30.0

    def compiles_on(self, device_type: str) -> bool:
        return device_type == "cuda" and self.kernels == "auto" if self.compile is None else self.compile

    def shards_among(self, world: int) -> int:
        """Return the number of ranks that share one copy of the model. An unresolved `auto` counts as all of them."""
        return min(self.shard_size, world) if isinstance(self.shard_size, int) else world

    def reshards(self, stack: str) -> bool:
        """Return True if the blocks of this stack free their gathered weights after use."""
        return stack != "concepts" if self.reshard == "token_blocks" else bool(self.reshard)

    def rows_a_rank(self, world: int) -> int:
        """The most sequences of a batch that a rank works on, whole or in part."""
        return -(-self.batch_size // (world // self.context_parallel))

    @property
    def last_step(self) -> int:
        """Where the run finishes or pauses."""
        return min(self.steps, self.stop_at or self.steps)

    def check(self) -> None:
        at_least("train", self, 1, "steps", "stop_at", "batch_size", "context_parallel")
        for name in "micro_batch_size", "shard_size":
            size = getattr(self, name)
            require(
                size in (None, "auto") or (isinstance(size, int) and size >= 1),
                f"train.{name} must be at least 1, auto or null, not {size}",
            )
        if not isinstance(self.reshard, bool):
            one_of("train.reshard", self.reshard, "auto", "true", "token_blocks", "false")
        at_least("train", self, 0, "start_step")
        positive("train", self, "timeout_minutes", "tokens")
        one_of("train.init_with", self.init_with, "weights", "optimizer", "progress")
        one_of("train.precision", self.precision, "auto", "bf16", "float32")
        one_of("train.kernels", self.kernels, "auto", "torch")
        one_of("train.recompute", self.recompute, "none", "selective", "full")
        require(self.start_step < self.steps, f"train.start_step must be below train.steps ({self.steps})")
        require(
            self.init_from or self.init_with == "weights",
            f"train.init_with={self.init_with} needs train.init_from",
        )
        require(
            self.init_from or self.start_step * self.batch_size + (self.data_offset or 0) >= 0,
            f"train.data_offset ({self.data_offset}) lies before the start of the data",
        )
        previous = 0
        for span in self.skip_batches:
            require(
                len(span) == 2 and previous < span[0] <= span[1],
                f"train.skip_batches takes rising ranges that do not overlap, like [[101, 120]], not {span}",
            )
            previous = span[1]


@dataclass
class LossConfig:
    #: Weight of the next-concept loss (the paper's alpha).
    ncp: float = 1.0
    #: Weight of the loss that trains the codebooks (the paper's beta).
    vq: float = 1.0
    #: Weight of multi-token prediction, in a model with `model.mtp`.
    mtp: float = 0.3
    #: Weight of the mean squared logsumexp of the logits.
    z: float = 1e-5
    #: Weights of the losses in `model.parts`, by their names; 1 where none is given.
    added: dict[str, float] = field(default_factory=dict)

    def check(self) -> None:
        for name, weight in self.added.items():
            require(0 <= weight < math.inf, f"loss.added.{name} must be at least 0, not {weight}")
        at_least("loss", self, 0, "ncp", "vq", "mtp", "z")


@dataclass
class OptimConfig(NotesAssignments):
    #: `muon` (Muon for the blocks' matrices and AdamW for the rest) or `adamw`.
    name: str = "muon"
    #: Peak learning rate.
    lr: float = 3e-4
    #: Decoupled weight decay, on everything but the embeddings.
    weight_decay: float = 0.1
    #: AdamW's first beta.
    beta1: float = 0.9
    #: AdamW's second beta.
    beta2: float = 0.95
    #: AdamW's epsilon.
    eps: float = 1e-8
    #: Peak learning rate of the Muon matrices; null means `lr`.
    muon_lr: float | None = None
    #: Their weight decay; null means `weight_decay`.
    muon_weight_decay: float | None = None
    #: Muon's momentum.
    muon_momentum: float = 0.95
    #: Whether that momentum is Nesterov's.
    muon_nesterov: bool = True
    #: Largest gradient norm; null for no clipping.
    clip: float | None = 1.0
    #: After the warm-up: `cosine`, `linear` or `wsd` (stable, then a linear decay).
    schedule: str = "cosine"
    #: Steps of linear warm-up.
    warmup_steps: int = 0
    #: Steps of a second warm-up: from `train.start_step`, and where a run is extended.
    rewarm_steps: int = 0
    #: The step at which the decay ends; null means `train.steps`.
    schedule_steps: int | None = None
    #: The last learning rate, as a share of the peak.
    final_lr_fraction: float = 0.1
    #: The share of the schedule that `wsd` spends decaying.
    decay_fraction: float = 0.2
    #: Skip a step whose loss or gradient norm is this many deviations above the recent mean; null for never.
    spike_sigmas: float | None = None
    #: The steps that count as recent.
    spike_window: int = 128

    def check(self) -> None:
        one_of("optim.name", self.name, "muon", "adamw")
        one_of("optim.schedule", self.schedule, "cosine", "linear", "wsd")
        at_least(
            "optim",
            self,
            0,
            "lr",
            "muon_lr",
            "weight_decay",
            "muon_weight_decay",
            "warmup_steps",
            "rewarm_steps",
        )
        at_least("optim", self, 1, "schedule_steps")
        at_least("optim", self, 4, "spike_window")
        positive("optim", self, "eps", "clip", "spike_sigmas")
        for name in "beta1", "beta2", "muon_momentum":
            require(0 <= getattr(self, name) < 1, f"optim.{name} must be at least 0 and below 1")
        for name in "final_lr_fraction", "decay_fraction":
            require(0 <= getattr(self, name) <= 1, f"optim.{name} must be between 0 and 1")


@dataclass
class CheckpointConfig:
    #: Save every this many steps; null for never. The last step is always saved.
    every: int | None = 1000
    #: Also save when this long has passed since the last save; null for never.
    every_minutes: float | None = 30.0
    #: How many of the newest to keep, beside milestones; null keeps all.
    keep: int | None = 2
    #: Save every this many steps and keep those for good; null for none.
    milestone_every: int | None = None
    #: Also keep for good the last step at the peak learning rate, from which a branch can anneal or train longer.
    milestone_before_decay: bool = False

    def check(self) -> None:
        at_least("checkpoint", self, 1, "every", "keep", "milestone_every")
        positive("checkpoint", self, "every_minutes")


@dataclass
class LogConfig:
    #: Write a row of metrics every this many steps. Only such steps wait for the GPU.
    every: int = 10
    #: Measure the held-out loss every this many steps; null means at the last step only.
    validate_every: int | None = 500
    #: Run the concept probes, which cost four validations, every this many steps; null means at the last step only.
    probe_every: int | None = 5000
    #: Log each layer's largest attention logit and head norms every this many steps; null for never.
    attention_every: int | None = 500
    #: Record a profiler trace of three steps from this one, in the run's `profile` folder.
    profile_at: int | None = None
    #: Also log to this W&B project.
    wandb_project: str | None = None
    #: The W&B team or user; null means your default.
    wandb_entity: str | None = None

    def check(self) -> None:
        at_least("log", self, 1, "every", "validate_every", "probe_every", "attention_every", "profile_at")


def is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
