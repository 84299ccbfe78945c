"""A recipe on a number of ranks, with the sizes from which its memory and its step time are estimated."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ...model.cost import flops_per_token, values_saved_by_parts
from ...model.weights import build_empty
from ..optim import muon
from ..optim.optimizer import muon_names
from ..recipe import TrainRecipe
from .hardware import GPUS, Gpu
from .sharding import uses_fsdp


class ModelSizes:
    """What no layout changes. Finding it builds the model, so all the layouts of one recipe share it."""

    def __init__(self, recipe: TrainRecipe) -> None:
        self._config, self._seq_len, model = recipe.model, recipe.data.seq_len, build_empty(recipe.model)
        self.shapes: dict[str, Any] = {name: tuple(each.shape) for name, each in model.named_parameters()}
        self.muon_shapes: list[muon.Shape] = [self.shapes[name] for name in muon_names(model, recipe.optim)]
        #: The numbers of parameters in all, and in each of three parts.
        self.parameters = sum(map(math.prod, self.shapes.values()))
        in_blocks = {name: math.prod(shape) for name, shape in self.shapes.items() if ".blocks." in name}
        self.in_concept_blocks = sum(count for name, count in in_blocks.items() if name.startswith("concepts."))
        self.in_token_blocks = sum(in_blocks.values()) - self.in_concept_blocks
        self.outside_blocks = self.parameters - sum(in_blocks.values())

    @cached_property
    def flops_per_token(self) -> float:
        return flops_per_token(self._config, self._seq_len).total

    @cached_property
    def saved_by_parts(self) -> tuple[float, float]:
        return values_saved_by_parts(self._config, self._seq_len)


@dataclass(frozen=True)
class Layout:
    """How a recipe runs on some number of ranks."""

    recipe: TrainRecipe
    world: int
    device_type: str = "cuda"
    gpu: Gpu = GPUS["h100"]
    #: The GPUs of a whole node.
    node_size: int = 8
    sizes: ModelSizes = field(default=None, compare=False, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.sizes is None:
            object.__setattr__(self, "sizes", ModelSizes(self.recipe))

    @property
    def node(self) -> int:
        """The number of ranks on each node."""
        return self.world if self.world <= self.node_size else math.gcd(self.world, self.node_size)

    @property
    def shards(self) -> int:
        return self.recipe.train.shards_among(self.world)

    @property
    def replicas(self) -> int:
        return self.world // self.shards

    @property
    def tokens_a_row(self) -> int:
        """The number of each sequence's tokens that one rank works on."""
        return -(-self.recipe.data.seq_len // self.recipe.train.context_parallel)

    @property
    def value_bytes(self) -> int:
        precision = self.recipe.train.precision
        return 2 if precision == "bf16" or (precision == "auto" and self.is_gpu) else 4

    @property
    def is_gpu(self) -> bool:
        return self.device_type == "cuda"

    @property
    def compiled(self) -> bool:
        return self.recipe.train.compiles_on(self.device_type)

    @property
    def uses_fsdp(self) -> bool:
        return uses_fsdp(self.recipe.train, self.world, self.value_bytes < 4)

    def changed(self, **settings: Any) -> "Layout":
        """Return this layout with other values in the recipe's train section."""
        return replace(self, recipe=replace(self.recipe, train=replace(self.recipe.train, **settings)))
