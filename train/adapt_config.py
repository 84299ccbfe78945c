"""The `adapt` section of a recipe."""

from dataclasses import dataclass, field, replace

from ..data.config import HeldOutConfig, Locate
from ..settings import at_least, one_of, positive, require
from .eval_config import files_among

LORA_TARGETS = ("query", "key", "value", "output", "gate", "up", "down")


@dataclass
class AdaptConfig:
    #: How to adapt `train.init_from`: `vq` (codebooks and prediction heads), `lora` or `full`; null is pretraining.
    method: str | None = None
    #: Each method's learning rate, unless you set `optim.lr`. One that is left out follows the base's size.
    method_lr: dict[str, float] = field(default_factory=dict)
    #: LoRA's rank; null means the one whose number of parameters is nearest to that of `vq`, or 8 for a plain model.
    rank: int | None = None
    #: Multiplies LoRA's update: its alpha over its rank.
    scale: float = 2.0
    #: The matrices of each block that LoRA adapts.
    targets: list[str] = field(default_factory=lambda: list(LORA_TARGETS))
    #: Token ids whose rows of the embedding and head LoRA trains too. A run adds the special tokens of its data.
    tokens: list[int] = field(default_factory=list)
    #: General text on which to measure forgetting; if it names no shards, what the base's own run held out.
    general: HeldOutConfig = field(default_factory=HeldOutConfig)
    #: Suites of `ncp eval` to run on the base and on the result, when the run ends.
    suites: list[str] = field(default_factory=list)
    #: lm-eval tasks to run in the same way.
    tasks: list[str] = field(default_factory=list)
    #: The most examples of each task; null means all.
    limit: int | None = None
    #: Let those benchmarks run code that the model writes, with your rights and no sandbox.
    run_code: bool = False

    @property
    def has_benchmarks(self) -> bool:
        return bool(self.suites or self.tasks)

    def check(self) -> None:
        if self.method is not None:
            one_of("adapt.method", self.method, "vq", "lora", "full")
        require(self.method or not self.has_benchmarks, "adapt.suites and adapt.tasks need adapt.method")
        for method in self.method_lr:
            one_of("a key of adapt.method_lr", method, "vq", "lora", "full")
        at_least("adapt", self, 1, "rank", "limit")
        positive("adapt", self, "scale")
        require(self.targets, f"adapt.targets must name some of {', '.join(LORA_TARGETS)}")
        for target in self.targets:
            one_of("adapt.targets", target, *LORA_TARGETS)
        self.general.check("adapt.general")

    def located(self, locate: Locate) -> "AdaptConfig":
        return replace(
            self,
            general=self.general.located(locate),
            suites=files_among(self.suites, locate),
            tasks=files_among(self.tasks, locate),
        )
