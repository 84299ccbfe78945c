"""All the sections that decide a run, with what follows from several of them."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, get_type_hints

import yaml

from ..data.config import DataConfig, HeldOutConfig
from ..model.config import ModelConfig
from ..model.drafter.config import DraftConfig
from ..settings import positive, require
from .adapt_config import AdaptConfig
from .config import CheckpointConfig, LogConfig, LossConfig, OptimConfig, RunConfig, TrainConfig, is_due
from .dotted_keys import flat, nested
from .eval_config import EvalConfig, Scorer
from .graft_config import GraftConfig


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
    provenance: Provenance = field(default_factory=Provenance, compare=False, repr=False)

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

    @property
    def has_windows(self) -> bool:
        """Whether the sequences are long enough for sliding-window attention to hide any position."""
        return self.model.window is not None and self.model.window < self.data.seq_len - 1

    def with_tokens_as_steps(self) -> TrainConfig:
        """A run knows its length in steps alone."""
        if self.train.tokens is None:
            return self.train
        positive("train", self.train, "tokens")
        return replace(self.train, tokens=None, steps=math.ceil(self.train.tokens / max(self.tokens_a_step, 1)))

    def refresh(self) -> None:
        """Derive again the values that follow from keys which Python has changed. Only a loaded recipe has any."""

    @property
    def last_step_before_decay(self) -> int:
        """The last step at the peak learning rate: the end of the warm-up, or under `wsd` of the stable phase."""
        optim = self.optim
        end = optim.schedule_steps or self.train.steps
        stable_until = end - round(optim.decay_fraction * end) if optim.schedule == "wsd" else 0
        return max(optim.warmup_steps, stable_until)

    def is_milestone(self, step: int) -> bool:
        before_decay = self.checkpoint.milestone_before_decay and step == self.last_step_before_decay
        return before_decay or is_due(step, self.checkpoint.milestone_every)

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
            (
                method != "lora",
                "adapt.method is not lora",
                ["adapt.rank", "adapt.tokens", "adapt.scale", "adapt.targets"],
            ),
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
