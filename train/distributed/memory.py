"""The memory that one rank needs, worked out from a recipe without building anything.

A step peaks at one of four moments; the estimate is the largest of them, by part.
"""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ...kernels.cross_entropy import rows_a_slice
from ...model.cost import values_saved_by_parts
from ...model.weights import build_empty, parameter_shapes
from ..micro_batches import micro_batch_rows
from ..optim import muon
from ..optim.optimizer import muon_names
from ..recipe import TrainRecipe
from ..tasks import task_class
from .compute_weights import BUCKET_VALUES
from .sharding import blocks_a_unit, uses_fsdp

Parts = dict[str, float]
GIB = 2**30
#: Not for tensors: the CUDA context and NCCL's buffers, and the share that the allocator loses to fragments.
RESERVED_GIB, FRAGMENTED = 3.0, 0.05
#: Beside its rows, a micro-batch costs about as much as this many tokens: launches, and adding up its gradients.
MICRO_BATCH_COST = 2048


@dataclass(frozen=True)
class Layout:
    """How a recipe runs on some number of ranks."""

    recipe: TrainRecipe
    world: int
    device_type: str = "cuda"

    @property
    def shards(self) -> int:
        return min(self.recipe.train.shard_size or self.world, self.world)

    @property
    def tokens_a_row(self) -> int:
        """That one rank works on."""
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
        """With other values in the train section."""
        return replace(self, recipe=replace(self.recipe, train=replace(self.recipe.train, **settings)))

    def muon_shapes(self) -> list[muon.Shape]:
        model = build_empty(self.recipe.model)
        shapes = (model.get_parameter(name).shape for name in muon_names(model, self.recipe.optim))
        return [(height, width) for height, width in shapes]


def _block_bytes(layout: Layout, recompute: str) -> float:
    """What a block keeps of one position for the backward pass."""
    model, size = layout.recipe.model, layout.value_bytes
    attention = 2 * (model.query_width + model.key_width)  # queries, keys, values and the result
    if (degree := layout.recipe.train.context_parallel) > 1 and recompute == "none":
        # The result is kept by head and by position, and keys and values are copied if they have too few heads.
        attention += model.query_width + 2 * model.key_width * (degree // math.gcd(degree, model.key_value_heads) - 1)
    normed = 2 * model.width + (model.query_width + model.key_width) * (model.qk_norm != "none")
    if recompute == "full":
        return size * model.width
    if recompute == "selective":
        return size * ((3 - model.pre_norm) * model.width + attention)
    if layout.compiled:
        kept = size * (2 * model.width + attention + normed + 3 * model.ffn_width)
        if layout.recipe.train.float8:  # the matmuls' inputs take a byte each, and the widest is computed again
            kept -= (size - 1) * 2 * model.width + size * model.ffn_width
            kept += model.query_width * (1 - size * (degree > 1))
        return kept
    # Only GPUs have a fused RMSNorm; elsewhere each norm keeps two float32 states.
    return size * (2 * model.width + attention + 4 * model.ffn_width) + normed * (size if layout.is_gpu else 8)


def _route_states(layout: Layout) -> float:
    """Token states that are kept outside the blocks."""
    model = layout.recipe.model
    states = 3.0 + 6 * model.mtp  # the last norm and the head
    if model.routes != "none":
        layers = model.encoder_layers + model.decoder_layers + model.concept_layers / model.chunk
        states += layers * (3 if model.grafted else 1)  # a graft also keeps each state at its own size, and its change
    if model.has_concepts:
        states += 1 + (8 + model.segments * model.codes / model.width) / model.chunk
        signals = 1 + model.concept_layers * model.routes_across
        if layout.recipe.train.context_parallel > 1:  # copied for each position
            states += signals
        elif layout.recipe.data.mask_documents:
            states += signals / model.chunk
    if model.routes_across:  # the inputs of the routers, and the pooled encoder states
        states += 2 * model.decoder_layers + (model.concept_layers + model.encoder_layers - 1) / model.chunk
    return states


def memory_by_part(layout: Layout) -> Parts:
    """Bytes at the step's peak."""
    recipe, shards, size = layout.recipe, layout.shards, layout.value_bytes
    model, train = recipe.model, recipe.train
    micro_batches, rows = micro_batch_rows(train, layout.world)
    tokens = rows * layout.tokens_a_row
    shapes = parameter_shapes(model)
    held = sum(-(-shape[0] // shards) * math.prod(shape[1:]) for shape in shapes.values())
    values = Counter[bool]()
    for name, shape in shapes.items():
        values[".blocks." in name] += math.prod(shape)
    depth = model.layers + model.mtp
    block, table = values[True] / depth, model.vocab * model.width
    matrices = layout.muon_shapes()
    in_muon = sum(-(-height // shards) * width for height, width in matrices)
    always = {"weights": 4.0 * held, "optimiser": 4.0 * (2 * held - in_muon)}

    token_layers = depth - model.concept_layers * (1 - 1 / model.chunk)
    activations = tokens * token_layers * _block_bytes(layout, train.recompute)
    in_blocks, in_others = values_saved_by_parts(model, recipe.data.seq_len)
    forward = always | {
        "gradients": 4.0 * held * (micro_batches > 1),
        "block activations": activations,
        "route activations": tokens * size * model.width * _route_states(layout),
    }
    if model.parts:
        in_others *= train.context_parallel if model.added_losses else 1  # those get whole rows
        forward["activations of your parts"] = tokens * size * (in_blocks * (train.recompute != "full") + in_others)
    slice_rows = min(rows_a_slice(model.vocab, layout.device_type), tokens)
    padded_copy = table * layout.is_gpu
    logits = size * (slice_rows * model.vocab + padded_copy + table)
    redone = tokens * _block_bytes(layout, "none") * (train.recompute != "none")
    in_block = redone + tokens * size * (2 * model.ffn_width + 2 * model.width) + size * block
    whole_gradients = always | {"gradients": 4.0 * held}
    at_update = whole_gradients | _muon_scratch(layout, matrices)

    if not layout.uses_fsdp:
        narrow = size * held * (size < 4)
        waiting = 4 * table * (micro_batches > 1)
        if narrow:  # its gradients wait for the end of the pass, and are then added up a bucket at a time
            waiting = narrow * (micro_batches > 1) + size * max(table, min(held, BUCKET_VALUES))
        moments = (
            forward | {"output loss": logits},
            forward | {"backward pass": in_block + size * table},
            whole_gradients | {"backward pass": waiting},
            at_update,
        )
        return max(moments, key=total) | {"narrow weights": narrow}

    gathered = size * (values[False] + (0 if train.reshard else values[True]))
    # A gradient is copied to float32 to be reduced, and the copy is held until the next one's turn.
    reduced_table = 4 * table * (1 + (shards > 1) / shards)
    at_loss = forward | {"gathered weights": gathered, "output loss": max(logits, size * table + reduced_table)}
    unit = block * min(blocks_a_unit(block), model.decoder_layers)
    prefetched = size * unit * train.reshard * (3 if shards > 1 else 1)
    in_first_block = forward | {
        "gathered weights": gathered - size * table * (train.reshard or micro_batches == 1) + prefetched,
        "backward pass": in_block + reduced_table,
    }
    at_embedding = whole_gradients | {
        "gathered weights": gathered if micro_batches > 1 and not train.reshard else size * (values[False] - table),
        "backward pass": size * table + 4 * table * (micro_batches > 1 or shards > 1),
    }
    return max(at_loss, in_first_block, at_embedding, at_update, key=total)


def _muon_scratch(layout: Layout, matrices: list[muon.Shape]) -> Parts:
    most = 0
    for hands in muon.deal(matrices, layout.shards):
        for hand in hands:
            same_shape = Counter(matrices[i] for i in hand)
            batch = max((count * math.prod(shape) for shape, count in same_shape.items()), default=0)
            # A round's values are held once; one batch of them also in the iteration, and joined if it was sharded.
            most = max(most, sum(math.prod(matrices[i]) for i in hand) + (3 + (layout.shards > 1)) * batch)
    return {"Muon's scratch": most * (4 if layout.device_type == "cpu" else layout.value_bytes)}


def total(parts: Parts) -> float:
    return sum(parts.values())


def usable_bytes(gpu_bytes: float) -> float:
    return (gpu_bytes - RESERVED_GIB * GIB) * (1 - FRAGMENTED)


def best_micro_batch(layout: Layout, usable: float) -> int:
    """The largest that fits, unless a smaller one saves more in padding. It is 1 if none fits."""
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
