"""The `draft` section of a recipe: the sizes of a drafter, and how it is trained."""

from dataclasses import dataclass

from ...settings import at_least, one_of, positive, require
from ..config import ModelConfig

#: These decide what a drafter's weights mean, so a run cannot change them.
ARCHITECTURE_KEYS = tuple(
    f"draft.{name}"
    for name in ("layers", "block", "context_layers", "concept", "mixer_rank", "mixer_group", "selector_rank")
)


def evenly_spaced(count: int, depth: int) -> list[int]:
    """Layers counted from 0, centred in the stack: 5 of 16 are 1, 4, 7, 10 and 13."""
    stride = depth // count
    first = (depth - 1 - stride * (count - 1)) // 2
    return [first + stride * index for index in range(count)]


@dataclass
class DraftConfig:
    #: Train a drafter of this many layers for the frozen model `train.init_from`; null trains no drafter.
    layers: int | None = None
    #: Tokens proposed in one pass.
    block: int = 16
    #: How many of the target's decoder layers the drafter reads, evenly spaced; all of them if it has fewer.
    context_layers: int = 5
    #: Whether the drafter receives the target's forecast of the next concept.
    concept: bool = True
    #: Rank of the function that adapts the local mixer to each slot.
    mixer_rank: int = 64
    #: Channels that share one adaptation of the local mixer.
    mixer_group: int = 16
    #: Tokens of each slot that the path selector chooses among.
    candidates: int = 16
    #: Size of the space in which the path selector matches a token with its predecessor.
    selector_rank: int = 256
    #: Blocks trained on in each sequence; every position starts one if there are fewer.
    anchors: int = 512
    #: What the slots learn: the `target`'s distribution, or the next token of the `text`.
    labels: str = "target"
    #: Slot j, counted from 0, has the weight exp(-j / slot_decay) in the loss.
    slot_decay: float = 7.0
    #: Weight of the path selector's loss.
    selector_weight: float = 1.0

    def tapped(self, target: ModelConfig) -> list[int]:
        return evenly_spaced(min(self.context_layers, target.decoder_layers), target.decoder_layers)

    def check(self) -> None:
        at_least("draft", self, 1, "layers", "block", "context_layers", "mixer_rank", "mixer_group")
        at_least("draft", self, 1, "candidates", "selector_rank", "anchors")
        at_least("draft", self, 0, "selector_weight")
        positive("draft", self, "slot_decay")
        one_of("draft.labels", self.labels, "target", "text")

    def check_target(self, target: ModelConfig) -> None:
        require(
            "block" not in target.parts, "a drafter starts from the target's blocks, which must be the built-in ones"
        )
        require(
            self.layers is not None and self.layers <= target.decoder_layers,
            f"draft.layers ({self.layers}) must be from 1 to the target's {target.decoder_layers} decoder layers, "
            "which they start from",
        )
        require(
            target.has_concepts or not self.concept,
            "the target is a plain model, with no concepts to give a drafter: set draft.concept=false",
        )
        require(
            target.width % self.mixer_group == 0,
            f"draft.mixer_group ({self.mixer_group}) must divide the target's width ({target.width})",
        )
        require(
            self.candidates <= target.vocab,
            f"draft.candidates ({self.candidates}) is more than the target's vocabulary ({target.vocab})",
        )
