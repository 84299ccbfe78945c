"""The traffic and the time of a step on GPUs, estimated from a layout. Nothing here is measured.

NCCL's all-gather, reduce-scatter and all-reduce are rings. A ring that spans nodes carries each byte into each node
once, and runs at the speed of its slowest link.
"""

import math
from typing import NamedTuple

from ..micro_batches import micro_batch_rows
from ..optim import muon
from .layout import Layout

#: The share of the peak FLOP/s that is assumed while a GPU waits for nothing.
MFU = 0.45
#: The bus bandwidth in GB/s that is assumed between cards without NVLink.
PCIE = 16.0
#: A node's network in Gb/s: an ordinary one, and that of NVIDIA's reference clusters for each generation of GPU.
ORDINARY_NETWORK = 100.0
REFERENCE_NETWORKS = {8: 1600.0, 9: 3200.0, 10: 3200.0}
#: Traffic that overlaps computation still costs this share of its time, as NCCL's kernels take part of the GPU.
INTERFERENCE = 0.1
#: The share of context parallelism's all-to-alls that no matmul hides: the values both ways, and the result forward.
EXPOSED_SWAPS = 3 / 8
#: Seconds of the host's work in a compiled micro-batch: for each block, for each route, and FSDP's for each tensor.
#: Fitted to bench/host_work.py. Recomputing a block costs the host a third more.
HOST_A_BLOCK, HOST_A_ROUTE, HOST_A_SHARDED_TENSOR = 2e-3, 0.8e-3, 0.07e-3


class StepTime(NamedTuple):
    #: The forward and backward passes on the GPU.
    compute: float
    #: What traffic adds to those.
    waiting: float
    #: What the host needs to launch them. The GPU waits for it if that is longer than its own work.
    host: float
    #: Muon's all-to-alls and Newton-Schulz iterations.
    muon: float

    @property
    def total(self) -> float:
        return max(self.compute + self.waiting, self.host) + self.muon


class Weights(NamedTuple):
    """Weights that are gathered and reduced alike, and the computation that can hide their traffic."""

    parameters: int
    flops_per_token: float
    #: Whether they are gathered for each forward and backward pass, and not just once a step.
    is_resharded: bool


def link_speed(layout: Layout) -> float:
    """Return the GB/s between two GPUs of one node."""
    return layout.gpu.nvlink or PCIE


def usual_network(layout: Layout) -> float:
    """Return the Gb/s that a node of these GPUs is assumed to have, if the user gives none."""
    return REFERENCE_NETWORKS[layout.gpu.generation] if layout.gpu.nvlink else ORDINARY_NETWORK


def _weights(layout: Layout) -> list[Weights]:
    sizes, model, train = layout.sizes, layout.recipe.model, layout.recipe.train
    head_flops, concept_flops = 6 * model.vocab * model.width, 6 * sizes.in_concept_blocks / model.chunk
    return [
        Weights(sizes.in_token_blocks, sizes.flops_per_token - concept_flops - head_flops, train.reshards("decoder")),
        Weights(sizes.in_concept_blocks, concept_flops, train.reshards("concepts")),
        Weights(sizes.outside_blocks, head_flops, False),
    ]


def _ring_share(ranks: int) -> float:
    """Return the share of a tensor that each rank receives when it is gathered or reduce-scattered."""
    return (ranks - 1) / ranks


def traffic(layout: Layout) -> dict[str, float]:
    """Return the bytes into one GPU in one step, by purpose."""
    model, train, sizes = layout.recipe.model, layout.recipe.train, layout.sizes
    micro_batches, rows = micro_batch_rows(train, layout.world)
    gathers = (each.parameters * (2 * micro_batches if each.is_resharded else 1) for each in _weights(layout))
    remote, degree = _ring_share(layout.shards), train.context_parallel
    layers = model.layers + model.mtp - model.concept_layers * (1 - 1 / model.chunk)
    keys = model.key_width * (degree // math.gcd(degree, model.key_value_heads))
    passes = 2 if train.recompute == "none" else 3
    swapped = passes * micro_batches * rows * layout.tokens_a_row * layers * 2 * (model.query_width + keys)
    return {
        "gathering weights": layout.value_bytes * sum(gathers) * remote,
        "reducing gradients": 4 * micro_batches * sizes.parameters * remote,
        "between replicas": 2 * 4 * sizes.parameters / layout.shards * _ring_share(layout.replicas),
        "Muon": 2 * layout.value_bytes * sum(map(math.prod, sizes.muon_shapes)) / layout.shards * remote,
        "swapping sequence for heads": layout.value_bytes * swapped * _ring_share(degree),
    }


def _host_seconds(layout: Layout) -> float:
    model, train, names = layout.recipe.model, layout.recipe.train, layout.sizes.shapes
    routes = sum(name.endswith(".first") or "forecast_diags" in name for name in names) + model.has_concepts
    blocks = (model.layers + model.mtp) * (1 if train.recompute == "none" else 4 / 3)
    a_pass = HOST_A_BLOCK * blocks + HOST_A_ROUTE * routes + HOST_A_SHARDED_TENSOR * len(names) * layout.uses_fsdp
    return micro_batch_rows(train, layout.world)[0] * a_pass


def _muon_seconds(layout: Layout, flops_per_s: float, bytes_per_s: float) -> float:
    """Each round lasts as long as its busiest rank takes to receive, orthogonalise and send back."""
    shapes = layout.sizes.muon_shapes

    def seconds(shape: muon.Shape) -> float:
        moved = 2 * layout.value_bytes * math.prod(shape) * _ring_share(layout.shards)
        return muon.orthogonalise_flops(shape) / flops_per_s + moved / bytes_per_s

    rounds = muon.deal(shapes, layout.shards)
    return sum(max(sum(seconds(shapes[i]) for i in hand) for hand in hands) for hands in rounds)


def step_time(layout: Layout, network: float, mfu: float = MFU) -> StepTime:
    """Estimate a step's seconds, with `network` Gb/s into each node. The layout must have no `auto` left in it."""
    train, node, shards = layout.recipe.train, layout.node, layout.shards
    micro_batches, rows = micro_batch_rows(train, layout.world)
    flops_per_s, link, into_node = mfu * layout.gpu.tflops * 1e12, link_speed(layout) * 1e9, network / 8 * 1e9

    def ring_speed(span: int, rings: int) -> float:
        """For rings over `span` neighbouring ranks, of which `rings` share a node's network."""
        return link if span <= node else min(link, into_node / rings)

    def all_to_all_speed(ranks: int) -> float:
        return link if ranks <= node else min(link, into_node / node * (ranks - 1) / (ranks - node))

    def waiting(compute: float, transfer: float) -> float:
        return max(transfer - compute, 0) + INTERFERENCE * min(compute, transfer)

    tokens, waited = rows * layout.tokens_a_row, 0.0
    for each in _weights(layout):
        forward = tokens * each.flops_per_token / flops_per_s / 3
        a_byte = each.parameters * _ring_share(shards) / ring_speed(shards, 1)
        gather, reduce = layout.value_bytes * a_byte, 4 * a_byte
        backward_transfer = each.is_resharded * gather + reduce
        all_reduce = 2 * 4 * each.parameters / shards * _ring_share(layout.replicas)
        all_reduce /= ring_speed(layout.world, min(shards, node))
        # All weights are gathered in the first forward pass, and the replicas meet in the last backward pass.
        waited += waiting(forward, gather) + waiting(2 * forward, backward_transfer + all_reduce)
        waited += (micro_batches - 1) * waiting(forward, each.is_resharded * gather)
        waited += (micro_batches - 1) * waiting(2 * forward, backward_transfer)
    waited += EXPOSED_SWAPS * traffic(layout)["swapping sequence for heads"] / all_to_all_speed(train.context_parallel)
    compute = micro_batches * tokens * layout.sizes.flops_per_token / flops_per_s
    return StepTime(
        compute, waited, _host_seconds(layout), _muon_seconds(layout, flops_per_s, all_to_all_speed(shards))
    )
