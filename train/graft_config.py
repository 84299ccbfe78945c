"""The `graft` section of a recipe."""

from dataclasses import dataclass

from ..settings import at_least, one_of, positive


@dataclass
class GraftConfig:
    #: The routes to add to the plain model `train.init_from`: `none`, `within` or `all`; null means `all`.
    routes: str | None = None
    #: Layers of the new concept stack; 0 adds none, and null means a quarter of the base's layers.
    concept_layers: int | None = None
    #: The base's layers that become the encoder; null means half of them.
    after: int | None = None
    #: For this many steps only the new parameters train. The base's learning rate then has its own warm-up.
    frozen_steps: int = 0
    #: The new parameters' learning rate, as a multiple of the base's.
    lr_multiplier: float = 10.0

    @property
    def is_set(self) -> bool:
        """Any of the three keys that shape a graft makes the run one."""
        return (self.routes, self.concept_layers, self.after) != (None, None, None)

    def check(self) -> None:
        if self.routes is not None:
            one_of("graft.routes", self.routes, "none", "within", "all")
        at_least("graft", self, 0, "concept_layers", "frozen_steps")
        at_least("graft", self, 1, "after")
        positive("graft", self, "lr_multiplier")
