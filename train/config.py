"""The sections of a recipe that decide a run."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, get_type_hints

import yaml

from ..data.config import DataConfig, HeldOutConfig
from ..model.config import ModelConfig
from ..model.drafter.config import DraftConfig
from ..settings import at_least, one_of, positive, require
from .adapt_config import AdaptConfig
from .eval_config import EvalConfig, Scorer
from .graft_config import GraftConfig


@dataclass
class RunConfig:
    #: Names the run in reports and in W&B; null means the recipe's file name.
    name: str | None = None
    #: The run folder; null means runs/NAME.
    dir: str | None = None
    #: Decides the initial weights and the order of the data.
    seed: int = 0

    def check(self) -> None:
        at_least("run", self, 0, "seed")


@dataclass
class TrainConfig:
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
    #: What `init_from` gives: `weights`, also the `optimizer` state, or also its `progress` (step and data position).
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
    #: Compile each block; null means on GPUs, unless `kernels` is `torch`.
    compile: bool | None = None
    #: Activations to recompute: `none`, `selective` (the feed-forward's wide ones) or `full` (whole blocks).
    recompute: str = "none"
    #: Multiply by the blocks' matrices in [float8](long-context.md#float8). It needs the `float8` extra.
    float8: bool = False
    #: Ranks that [share each sequence](long-context.md#context-parallelism), each holding a piece of its activations.
    context_parallel: int = 1
    #: Ranks that share one copy of the model; null means all. Fewer gives hybrid sharding.
    shard_size: int | None = None
    #: Free each block's gathered weights after use. False is faster, if the whole model fits a GPU.
    reshard: bool = True
    #: End the job when a rank makes no progress for this long.
    timeout_minutes: float = 30.0

    def __post_init__(self) -> None:
        with suppress(ValueError):  # a recipe's values arrive as text, and a key that may be text is not converted
            if isinstance(self.micro_batch_size, str):
                self.micro_batch_size = int(self.micro_batch_size)

    def compiles_on(self, device_type: str) -> bool:
        return device_type == "cuda" and self.kernels == "auto" if self.compile is None else self.compile

    def rows_a_rank(self, world: int) -> int:
        """The most sequences of a batch that a rank works on, whole or in part."""
        return -(-self.batch_size // (world // self.context_parallel))

    @property
    def last_step(self) -> int:
        """Where the run finishes or pauses."""
        return min(self.steps, self.stop_at or self.steps)

    def check(self) -> None:
        at_least("train", self, 1, "steps", "stop_at", "batch_size", "shard_size", "context_parallel")
        size = self.micro_batch_size
        require(
            size in (None, "auto") or (isinstance(size, int) and size >= 1),
            f"train.micro_batch_size must be at least 1, auto or null, not {size}",
        )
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
class OptimConfig:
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


def flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested recipe by dotted keys."""
    result: dict[str, Any] = {}
    for key, value in tree.items():
        result |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return result


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flat`."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *path, name = key.split(".")
        holder = tree
        for part in path:
            holder = holder.setdefault(part, {})
        holder[name] = value
    return tree


def is_code_file(key: str) -> bool:
    return key.split(".")[:2] + key.split(".")[3:] == ["model", "parts", "file"]


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both values of each dotted key that differs. Code is known by its digest, wherever its file is."""
    pairs = {key: (before.get(key), now.get(key)) for key in [*before, *now] if not is_code_file(key)}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def setting_text(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def described(changes: Mapping[str, tuple[Any, Any]]) -> list[str]:
    return [f"{key} was {setting_text(old)}, is {setting_text(new)}" for key, (old, new) in changes.items()]


def is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


@dataclass
class Provenance:
    """Where a recipe's values came from, by dotted keys. A value that Python has changed since counts as typed."""

    #: Those that were not typed on the command line, and among them those that no file of the user's gave either.
    untyped: dict[str, Any] = field(default_factory=dict)
    unstated: dict[str, Any] = field(default_factory=dict)
    #: Parts that were set to null, and that a branch therefore does not take from its parent.
    dropped_parts: list[str] = field(default_factory=list)


@dataclass
class TrainRecipe:
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    adapt: AdaptConfig = field(default_factory=AdaptConfig)
    draft: DraftConfig = field(default_factory=DraftConfig)
    graft: GraftConfig = field(default_factory=GraftConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    provenance: Provenance = field(
        default_factory=Provenance, compare=False, repr=False, metadata={"omegaconf_ignore": True}
    )

    @classmethod
    def from_sections(cls, sections: dict[str, Any]) -> "TrainRecipe":
        """As a run stored it. Keys added since then have their defaults."""
        values = {name: dict(sections.get(name, {})) for name in SECTIONS}
        values["adapt"]["general"] = HeldOutConfig(**values["adapt"].get("general", {}))
        kinds = get_type_hints(TrainRecipe)
        read: dict[str, Any] = {"model": ModelConfig.from_dict, "data": DataConfig.from_dict}
        return TrainRecipe(
            **{name: read[name](each) if name in read else kinds[name](**each) for name, each in values.items()}
        )

    @property
    def tokens_a_step(self) -> int:
        return self.train.batch_size * self.data.seq_len

    def with_tokens_as_steps(self) -> TrainConfig:
        """A run knows its length in steps alone."""
        if self.train.tokens is None:
            return self.train
        positive("train", self.train, "tokens")
        return replace(self.train, tokens=None, steps=math.ceil(self.train.tokens / max(self.tokens_a_step, 1)))

    def scorer(self, ranks: Any, tokenizer: Any, is_resumed: bool) -> Scorer | None:
        """What runs the `eval` section's benchmarks. That code lies above this folder, so `launch` brings it."""
        require(not self.eval.has_benchmarks, "eval.suites and eval.tasks need a recipe from ncp.launch.load_recipe")
        return None

    @property
    def has_base(self) -> bool:
        """Whether the run builds on `train.init_from`, which its checkpoints then identify."""
        return self.adapt.method is not None or self.draft.layers is not None

    def sections(self) -> dict[str, Any]:
        """What decides the run. How it is launched is left out: set-up lines may hold secrets."""
        return {name: asdict(getattr(self, name)) for name in SECTIONS}

    def tree(self) -> dict[str, Any]:
        return {each.name: asdict(getattr(self, each.name)) for each in fields(self) if each.compare}

    def settings(self) -> dict[str, Any]:
        """By dotted keys."""
        return flat(self.tree())

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.tree(), sort_keys=False, allow_unicode=True)

    def is_typed(self, key: str) -> bool:
        return (key, self.settings().get(key)) not in self.provenance.untyped.items()

    def is_stated(self, key: str) -> bool:
        """By the user: on the command line, or in a file that is not bundled."""
        return (key, self.settings().get(key)) not in self.provenance.unstated.items()

    def stated_model(self) -> dict[str, Any]:
        """The part of the model section that the user has stated."""
        given = flat(asdict(replace(self.model, parts={})))
        stated = {key: value for key, value in given.items() if self.is_stated(f"model.{key}")}
        return nested(stated) | {"parts": dict.fromkeys(self.provenance.dropped_parts) | asdict(self.model)["parts"]}

    def with_stated_keys(self, architecture: ModelConfig) -> ModelConfig:
        """A bundled recipe's model section yields to the model that a run starts from, and the user's keys do not."""
        given, stated = asdict(architecture), self.stated_model()
        if self.model.yarn and not architecture.yarn:  # with the defaults of the keys that are not stated
            stated["yarn"] = asdict(self.model.yarn)
        for key in "yarn", "llama3_rope", "parts":
            stated |= {key: (given[key] or {}) | stated[key]} if stated.get(key) is not None else {}
        stated["parts"] = {name: part for name, part in stated["parts"].items() if part is not None}
        return ModelConfig.from_dict(given | stated | {"vocab_size": stated.get("vocab_size") or given["vocab_size"]})

    @property
    def ranks_asked_for(self) -> int:
        """On each machine. Only a recipe with a `launch` section asks for any."""
        return 1

    def context_degrees(self, world: int) -> list[int]:
        """The values that `train.context_parallel` can have on so many ranks."""
        common = math.gcd(world, self.model.heads) if self.draft.layers is None else 1
        return [degree for degree in range(1, common + 1) if common % degree == 0]

    def check_ranks(self, world: int) -> None:
        """The model section must be settled."""
        degree, possible = self.train.context_parallel, self.context_degrees(world)
        require(degree == 1 or self.draft.layers is None, "a drafter trains with train.context_parallel=1 only")
        require(
            degree in possible,
            f"train.context_parallel ({degree}) must divide both the number of ranks ({world}) and model.heads "
            f"({self.model.heads}). Here it can be {' or '.join(map(str, possible))}",
        )

    def batch_number(self, step: int) -> int:
        """The batch that a step reads, both counted from 1."""
        for first, last in self.train.skip_batches:
            if step >= first:
                step += last - first + 1
        return step

    def data_position(self, step: int) -> int:
        """Where the batch of a step starts in the order of the windows."""
        return (self.batch_number(step) - 1) * self.train.batch_size + (self.train.data_offset or 0)

    def idle_keys(self) -> dict[str, str]:
        """Keys that do nothing in this run, by their beginnings, each with the reason."""
        model, optim, method = self.model, self.optim, self.adapt.method
        concept_keys = ("loss.ncp", "loss.vq", "model.merge", "model.segments", "model.codes")
        reasons = [
            (not model.has_concepts, "the model has no concepts", concept_keys),
            (not model.mtp, "model.mtp is false", ["loss.mtp"]),
            (optim.name != "muon", f"optim.name is {optim.name}", ["optim.muon_"]),
            (optim.schedule != "wsd", f"optim.schedule is {optim.schedule}", ["optim.decay_fraction"]),
            (optim.spike_sigmas is None, "optim.spike_sigmas is null", ["optim.spike_window"]),
            (method != "lora", "adapt.method is not lora", ["adapt.rank", "adapt.scale", "adapt.targets"]),
            (method is None, "adapt.method is null", ["adapt."]),
            (self.draft.layers is None, "draft.layers is null", ["draft."]),
            (not model.grafted or not self.graft.is_set, "nothing is grafted", ["graft.frozen_steps", "graft.lr_"]),
            (not model.has_concepts, "no concepts are grafted", ["graft.after"]),
            (self.draft.layers is not None, "a drafter has losses of its own", ["loss."]),
            (self.train.init_with == "progress", "the step is the parent's", ["train.start_step"]),
            (not (self.data.mix or self.data.held_out.mix), "there is no mix file", ["data.mix_"]),
            (not self.data.mask_documents, "data.mask_documents is false", ["data.eos_id"]),
            (bool(self.data.pairs), "pairs end as their tokenizer says", ["data.eos_id"]),
            (not self.eval.has_benchmarks, "eval.suites and eval.tasks are empty", ["eval."]),
            (not self.log.wandb_project, "log.wandb_project is null", ["log.wandb_entity"]),
        ]
        return {key: reason for applies, reason, keys in reasons if applies for key in keys}

    def check(self) -> None:
        for section in (getattr(self, name) for name in SECTIONS):
            section.check()
        require(
            self.adapt.method is None or self.draft.layers is None,
            "a run either adapts a model (adapt.method) or trains a drafter (draft.layers): set one of them to null",
        )
        require(
            self.draft.layers is None or not self.eval.has_benchmarks,
            "a drafter leaves its model as it is, so eval.suites and eval.tasks would measure nothing",
        )
        if self.graft.is_set:
            require(self.train.init_from, "a graft builds on a trained plain model: name one in train.init_from")
            require(not self.has_base, "a graft trains the whole model, so adapt.method and draft.layers must be null")
        for name in self.loss.added:
            require(name in self.model.added_losses, f"loss.added.{name} names no loss in model.parts")
        if self.has_base:
            require(self.train.init_from, "this recipe builds on a trained model: name one in train.init_from")
            require(self.train.init_with == "weights", "a run that builds on a model needs train.init_with=weights")
        require(
            not self.model.has_concepts or self.data.seq_len >= 2 * self.model.chunk,
            f"data.seq_len ({self.data.seq_len}) must hold two chunks of model.chunk ({self.model.chunk}) tokens",
        )


SECTIONS = [section.name for section in fields(TrainRecipe) if section.name != "provenance"]
