"""Chooses the sharding and the micro-batch size that fit a GPU's memory, and says what to change if none does."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..dotted_keys import setting_text
from ..micro_batches import micro_batch_rows
from ..tasks import task_class
from .layout import Layout
from .memory import memory_by_part, nccl_bytes, side_stream_bytes, total, usable_bytes
from .step_time import ORDINARY_NETWORK, step_time

#: Beside its rows, a micro-batch costs about as much as this many tokens: launches, and adding up its gradients.
MICRO_BATCH_COST = 2048
#: The values of `train.reshard`, from the one that gathers least often to the one that needs least memory.
RESHARDING = (False, "token_blocks", True)
#: Another group size must be estimated this much faster than the smallest one that fills a node, to be chosen over it.
CLEAR_GAIN = 1.25
#: Sharing a sequence is cheaper than recomputing while it stays within a node, and leaves each GPU this many tokens.
SHORTEST_PIECE = 8192


@dataclass(frozen=True)
class Budget:
    """The memory of the fullest GPU."""

    #: Free bytes, before NCCL has allocated anything.
    free: float
    #: Whether the allocator has expandable segments.
    expandable: bool = True

    def usable(self, layout: Layout) -> float:
        """Return the bytes that this layout leaves for tensors."""
        return usable_bytes(self.free - nccl_bytes(layout) - side_stream_bytes(layout), self.expandable)

    def fits(self, layout: Layout) -> bool:
        return total(memory_by_part(layout)) <= self.usable(layout)


def best_micro_batch(layout: Layout, usable: float) -> int:
    """Return the largest size that fits, unless a smaller one saves more in padding. It is 1 if none fits."""
    if not task_class(layout.recipe).has_planned_memory:
        return 1
    share = layout.recipe.train.rows_a_rank(layout.world)

    def is_too_large(size: int) -> bool:
        return total(memory_by_part(layout.changed(micro_batch_size=size))) > usable

    def cost(size: int) -> int:
        return -(-share // size) * (size * layout.tokens_a_row + MICRO_BATCH_COST)

    if not is_too_large(share):  # tried apart, as it alone holds no gradients during a forward pass
        return share
    fitting = bisect_left(range(1, share), True, key=is_too_large)
    return min(range(1, fitting + 1), key=cost, default=1)


def shard_sizes(layout: Layout) -> list[int]:
    """Return the sizes of the groups that are whole nodes, and then those of the groups within a node."""
    divisors = [size for size in range(1, layout.world + 1) if layout.world % size == 0]
    parts_of_a_node = [size for size in divisors if size < layout.node and layout.node % size == 0]
    return [size for size in divisors if size % layout.node == 0] + parts_of_a_node


def choose_layout(layout: Layout, budget: Budget) -> Layout:
    """Resolve `auto` in `shard_size`, `reshard` and `micro_batch_size` to the fastest combination that fits.

    The speed is estimated for an ordinary network, as a layout that suits it loses little on a fast one, while the
    reverse can be six times slower. If nothing fits, the result is the layout that needs least memory.
    """
    train = layout.recipe.train
    sizes = shard_sizes(layout) if train.shard_size == "auto" else [layout.shards]
    modes = RESHARDING if train.reshard == "auto" else [train.reshard]

    def resolved(shards: int, reshard: bool | str) -> Layout:
        candidate = layout.changed(shard_size=shards, reshard=reshard)
        if train.micro_batch_size != "auto":
            return candidate
        return candidate.changed(micro_batch_size=best_micro_batch(candidate, budget.usable(candidate)))

    fitting = [each for shards in sizes for mode in modes if budget.fits(each := resolved(shards, mode))]
    if not fitting or not task_class(layout.recipe).has_planned_memory:
        return resolved(max(sizes), modes[-1])

    def seconds(candidate: Layout) -> float:
        return step_time(candidate, ORDINARY_NETWORK).total * (
            1 if candidate.shards == fitting[0].shards else CLEAR_GAIN
        )

    return min(fitting, key=seconds)


def _remedies(layout: Layout) -> Iterator[dict[str, Any]]:
    """Changes that save memory and leave the results as they are, those that cost least time first."""
    train = layout.recipe.train
    _, rows = micro_batch_rows(train, layout.world)
    while rows > 1:
        rows //= 2
        yield {"micro_batch_size": rows}
    if train.reshard is not True:
        yield {"reshard": True}
    if layout.shards < layout.world:
        yield {"shard_size": "auto"}
    wider = [degree for degree in layout.recipe.context_degrees(layout.world) if degree > train.context_parallel]
    cheap = [each for each in wider if each <= layout.node and layout.recipe.data.seq_len // each >= SHORTEST_PIECE]
    yield from ({"context_parallel": degree} for degree in cheap)
    if train.recompute == "none":
        yield {"recompute": "selective"}
    yield {"recompute": "full"}
    yield from ({"context_parallel": degree} for degree in wider if degree not in cheap)


def as_typed(changes: dict[str, Any]) -> str:
    """Return changes to the train section as the overrides of a command line."""
    return " ".join(f"train.{key}={setting_text(value)}" for key, value in changes.items())


def how_to_fit(layout: Layout, budget: Budget) -> str:
    """Return advice for a resolved layout that does not fit."""
    changes: dict[str, Any] = {}
    for remedy in _remedies(layout):
        changes |= remedy
        layout = layout.changed(**changes)
        if budget.fits(layout):
            return f"It fits with {as_typed(changes)}."
    for world in (layout.world * 2**doubling for doubling in range(1, 11)):
        for degree in layout.recipe.context_degrees(world):
            larger = replace(layout, world=world).changed(context_parallel=degree, shard_size=None)
            if degree >= layout.recipe.train.context_parallel and budget.fits(larger):
                changes |= {"shard_size": "auto"} | ({"context_parallel": degree} if degree > 1 else {})
                return f"No setting makes it fit on so few. It fits on {world} GPUs with {as_typed(changes)}."
    return "More of these GPUs will not help: shorten data.seq_len, or use a smaller model or larger GPUs."
