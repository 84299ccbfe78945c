"""The `eval` section of a recipe."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..data.config import Locate
from ..settings import at_least


def files_among(names: list[str], locate: Locate) -> list[str]:
    return [path if os.path.isfile(path := locate(name)) else name for name in names]


@dataclass
class EvalConfig:
    #: Suites of `ncp eval` to [score the model on](evaluation.md#during-training) as it trains, such as `small`.
    suites: list[str] = field(default_factory=list)
    #: lm-eval tasks to run in the same way.
    tasks: list[str] = field(default_factory=list)
    #: Run them every this many steps; null means at the last step only.
    every: int | None = None
    #: The most examples of each task; null means all.
    limit: int | None = None
    #: Let them run code that the model writes, with your rights and no sandbox.
    run_code: bool = False

    @property
    def has_benchmarks(self) -> bool:
        return bool(self.suites or self.tasks)

    def check(self) -> None:
        at_least("eval", self, 1, "every", "limit")

    def located(self, locate: Locate) -> "EvalConfig":
        return replace(self, suites=files_among(self.suites, locate), tasks=files_among(self.tasks, locate))


class Scorer(Protocol):
    def __call__(
        self, whole_model: Callable[[], Any], context: int, is_stopping: Callable[[], bool]
    ) -> dict[str, float]:
        """Called on all ranks. The first gets the scores of the benchmarks that did not fail."""
