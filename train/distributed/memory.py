"""The memory that one rank needs, worked out from a recipe without building anything.

A step peaks at one of four moments; the estimate is the largest of them, by part.
"""

import math
from collections import Counter

from ...kernels.cross_entropy import rows_a_slice
from ..micro_batches import micro_batch_rows
from ..optim import muon
from .compute_weights import BUCKET_VALUES
from .layout import Layout
from .sharding import blocks_a_unit

Parts = dict[str, float]
GIB = 2**30
#: Memory that no tensor gets: the CUDA context, and the kernels and workspaces that libraries load during a run.
CONTEXT_GIB, LIBRARIES_GIB = 0.5, 1.0
#: The share of the rest that the allocator reserves beyond what it hands out: with expandable segments, and without.
FRAGMENTED, FRAGMENTED_IN_FIXED_SEGMENTS = 0.05, 0.15
#: NCCL's buffers for each communicator, and in an all-to-all for each other GPU of the node (NVIDIA/nccl issue 1685).
#: The latter grow with the links between two GPUs: PCIe, an A100's NVLink, and later ones.
COMMUNICATOR_GIB, PCIE_PEER_GIB, A100_PEER_GIB, NVLINK_PEER_GIB = 0.5, 0.06, 0.37, 0.47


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
    sizes, matrices = layout.sizes, layout.sizes.muon_shapes
    held = sum(-(-shape[0] // shards) * math.prod(shape[1:]) for shape in sizes.shapes.values())
    depth = model.layers + model.mtp
    block, table = (sizes.in_token_blocks + sizes.in_concept_blocks) / depth, model.vocab * model.width
    in_muon = sum(-(-height // shards) * width for height, width in matrices)
    always = {"weights": 4.0 * held, "optimiser": 4.0 * (2 * held - in_muon)}

    token_layers = depth - model.concept_layers * (1 - 1 / model.chunk)
    activations = tokens * token_layers * _block_bytes(layout, train.recompute)
    in_blocks, in_others = sizes.saved_by_parts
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
    head_gradient = table * (size if tokens == slice_rows else 4)  # several slices are summed in float32
    logits = size * (slice_rows * model.vocab + padded_copy) + head_gradient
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

    kept_blocks = sizes.in_token_blocks * (not train.reshards("decoder"))
    kept_blocks += sizes.in_concept_blocks * (not train.reshards("concepts"))
    gathered = size * (sizes.outside_blocks + kept_blocks)
    # A gradient is copied to float32 to be reduced, and the copy is held until the next one's turn. The embedding's
    # is the last of a micro-batch, and so is still there in the next one's forward pass.
    reduced_table, reduced_before = 4 * table * (1 + (shards > 1) / shards), 4 * table * (micro_batches > 1)
    just_gathered = size * table * (micro_batches == 1 and shards > 1)  # the buffer of the head's all-gather
    output_loss = max(logits + reduced_before + just_gathered, size * table + reduced_table)
    at_loss = forward | {"gathered weights": gathered, "output loss": output_loss}
    unit = block * min(blocks_a_unit(block), model.decoder_layers)
    prefetched = size * unit * bool(train.reshard) * (3 if shards > 1 else 1)
    in_first_block = forward | {
        "gathered weights": gathered - size * table * (micro_batches == 1) + prefetched,
        "backward pass": in_block + reduced_table,
    }
    between_passes = gathered + size * unit * bool(train.reshard)
    at_embedding = whole_gradients | {
        "gathered weights": between_passes if micro_batches > 1 else size * (sizes.outside_blocks - table),
        "backward pass": size * table + 4 * table * (micro_batches > 1 or shards > 1),
    }
    return max(at_loss, in_first_block, at_embedding, at_update, key=total)


def _muon_scratch(layout: Layout, matrices: list[muon.Shape]) -> Parts:
    most = 0
    for hands in muon.deal(matrices, layout.shards):
        for hand in filter(None, hands):
            same_shape = Counter(matrices[i] for i in hand)
            batch = max((count * math.prod(shape) for shape, count in same_shape.items()), default=0)
            # A round's values are held once; one batch of them also in the iteration, and joined if it was sharded.
            most = max(most, sum(math.prod(matrices[i]) for i in hand) + (3 + (layout.shards > 1)) * batch)
    return {"Muon's scratch": most * (4 if layout.device_type == "cpu" else layout.value_bytes)}


def total(parts: Parts) -> float:
    return sum(parts.values())


def nccl_bytes(layout: Layout) -> float:
    """Estimate what NCCL allocates on a GPU, outside PyTorch's allocator, once every process group has communicated."""
    degree = layout.recipe.train.context_parallel
    communicators = (layout.world > 1) + (1 < layout.shards < layout.world) + (1 < layout.replicas < layout.world)
    all_to_all_groups = [degree, layout.shards] if layout.sizes.muon_shapes else [degree]
    peers = sum(min(size, layout.node) - 1 for size in all_to_all_groups)
    over_nvlink = A100_PEER_GIB if layout.gpu.generation == 8 else NVLINK_PEER_GIB
    a_peer = over_nvlink if layout.gpu.nvlink else PCIE_PEER_GIB
    return ((communicators + (degree > 1)) * COMMUNICATOR_GIB + peers * a_peer) * GIB


def side_stream_bytes(layout: Layout) -> float:
    """FSDP gathers on a stream of its own, whose pool keeps the largest buffer and lends it to no other stream."""
    return layout.value_bytes * layout.recipe.model.vocab * layout.recipe.model.width * (layout.shards > 1)


def usable_bytes(free: float, expandable: bool) -> float:
    """Return how much of a GPU's free memory the tensors of a step may take."""
    return (free - LIBRARIES_GIB * GIB) * (1 - (FRAGMENTED if expandable else FRAGMENTED_IN_FIXED_SEGMENTS))
