"""What a recipe will cost on some GPUs, and what to change if it does not fit them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...model.cost import flops_per_token, parameter_count
from ...model.weights import parameter_shapes
from ...settings import one_of, require
from ...train.distributed.hardware import GPUS
from ...train.distributed.memory import GIB, Layout, Parts, best_micro_batch, memory_by_part, total, usable_bytes
from ...train.dotted_keys import setting_text
from ...train.micro_batches import micro_batch_rows
from ...train.optim import muon
from ...train.recipe import TrainRecipe

#: Bytes a second into one GPU from other nodes: a 400 Gb/s link for each.
NETWORK = 50e9
#: Sharing a sequence is cheaper than recomputing while it stays within a node, and leaves each GPU enough tokens.
NODE_GPUS, SHORTEST_PIECE = 8, 8192
#: Seconds of the host's work in a compiled micro-batch: for each block, for each route, and FSDP's for each tensor.
#: Fitted to bench/host_work.py. Recomputing a block costs the host a third more.
HOST_A_BLOCK, HOST_A_ROUTE, HOST_A_SHARDED_TENSOR = 2e-3, 0.8e-3, 0.07e-3


@dataclass(frozen=True)
class Plan:
    parameters: int
    flops_per_token: float
    tokens: int
    micro_batches: int
    micro_batch_size: int
    #: Bytes on one GPU at the step's peak, by part.
    memory: Parts
    usable_memory: float
    fits: bool
    #: Bytes into one GPU in one step, by purpose.
    communication: Parts
    #: What the host needs to launch a step. The GPU waits for it if that is longer than its own work.
    host_seconds: float
    step_seconds: float
    muon_share: float
    gpu_hours: float
    advice: list[str]


def _communication(layout: Layout) -> Parts:
    recipe, shards = layout.recipe, layout.shards
    micro_batches, rows = micro_batch_rows(recipe.train, layout.world)
    shapes = parameter_shapes(recipe.model)
    values = sum(map(math.prod, shapes.values()))
    in_blocks = sum(math.prod(shape) for name, shape in shapes.items() if ".blocks." in name)
    remote, replicas = (shards - 1) / shards, layout.world // shards
    gathered = micro_batches * (values + in_blocks) if recipe.train.reshard else values
    model, degree = recipe.model, recipe.train.context_parallel
    layers = model.layers + model.mtp - model.concept_layers * (1 - 1 / model.chunk)
    keys = model.key_width * (degree // math.gcd(degree, model.key_value_heads))
    passes = 2 if recipe.train.recompute == "none" else 3
    swapped = passes * micro_batches * rows * layout.tokens_a_row * layers * 2 * (model.query_width + keys)
    return {
        "gathering weights": layout.value_bytes * gathered * remote,
        "reducing gradients": 4 * micro_batches * values * remote,
        "between replicas": 2 * 4 * values / shards * (replicas - 1) / replicas,
        "Muon": 2 * layout.value_bytes * sum(map(math.prod, layout.muon_shapes())) / shards * remote,
        "swapping sequence for heads": layout.value_bytes * swapped * (degree - 1) / degree,
    }


def _muon_seconds(layout: Layout, flops_per_s: float) -> float:
    """Each round lasts as long as its busiest rank takes to receive, orthogonalise and send back."""
    shapes, remote = layout.muon_shapes(), (layout.shards - 1) / layout.shards

    def seconds(shape: muon.Shape) -> float:
        moved = 2 * layout.value_bytes * math.prod(shape) * remote
        return muon.orthogonalise_flops(shape) / flops_per_s + moved / NETWORK

    rounds = muon.deal(shapes, layout.shards)
    return sum(max(sum(seconds(shapes[i]) for i in hand) for hand in hands) for hands in rounds)


def _host_seconds(layout: Layout) -> float:
    model, train = layout.recipe.model, layout.recipe.train
    names = parameter_shapes(model)
    routes = sum(name.endswith(".first") or "forecast_diags" in name for name in names) + model.has_concepts
    blocks = (model.layers + model.mtp) * (1 if train.recompute == "none" else 4 / 3)
    a_pass = HOST_A_BLOCK * blocks + HOST_A_ROUTE * routes + HOST_A_SHARDED_TENSOR * len(names) * layout.uses_fsdp
    return micro_batch_rows(train, layout.world)[0] * a_pass


def _how_to_keep_busy(layout: Layout, usable: float) -> str:
    micro_batches, _ = micro_batch_rows(layout.recipe.train, layout.world)
    largest = layout.changed(micro_batch_size=best_micro_batch(layout, usable))
    if micro_batch_rows(largest.recipe.train, layout.world)[0] < micro_batches:
        return "set train.micro_batch_size=auto"
    if micro_batches > 1:
        return "make room for larger micro-batches"
    return "raise train.batch_size" + (", or use fewer GPUs" if layout.world > 1 else "")


def _remedies(layout: Layout) -> Iterator[dict[str, Any]]:
    """Changes that save memory and leave the results as they are, those that cost least time first."""
    train = layout.recipe.train
    _, rows = micro_batch_rows(train, layout.world)
    while rows > 1:
        rows //= 2
        yield {"micro_batch_size": rows}
    if not train.reshard:
        yield {"reshard": True}
    if layout.shards < layout.world:
        yield {"shard_size": None}
    for degree in layout.recipe.context_degrees(layout.world):
        if train.context_parallel < degree <= NODE_GPUS and layout.recipe.data.seq_len // degree >= SHORTEST_PIECE:
            yield {"context_parallel": degree}
    if train.recompute == "none":
        yield {"recompute": "selective"}
    yield {"recompute": "full"}
    for degree in layout.recipe.context_degrees(layout.world):
        if degree > train.context_parallel and (
            degree > NODE_GPUS or layout.recipe.data.seq_len // degree < SHORTEST_PIECE
        ):
            yield {"context_parallel": degree}


def _as_typed(changes: dict[str, Any]) -> str:
    return " ".join(f"train.{key}={setting_text(value)}" for key, value in changes.items())


def _how_to_fit(layout: Layout, usable: float) -> str:
    changes: dict[str, Any] = {}
    for remedy in _remedies(layout):
        changes |= remedy
        layout = layout.changed(**changes)
        if total(memory_by_part(layout)) <= usable:
            return f"It fits with {_as_typed(changes)}."
    for world in (layout.world * 2**doubling for doubling in range(1, 11)):
        for degree in (
            each for each in layout.recipe.context_degrees(world) if each >= layout.recipe.train.context_parallel
        ):
            if total(memory_by_part(replace(layout, world=world).changed(context_parallel=degree))) <= usable:
                changes |= {"context_parallel": degree} if degree > 1 else {}
                return f"No setting makes it fit on so few. It fits on {world} GPUs with {_as_typed(changes)}."
    return "More of these GPUs will not help: shorten data.seq_len, or use a smaller model or larger GPUs."


def make_plan(recipe: TrainRecipe, gpus: int, gpu: str, mfu: float) -> Plan:
    one_of("--gpu", gpu, *GPUS)
    require(gpus >= 1, f"--gpus must be at least 1, not {gpus}")
    require(0 < mfu <= 1, f"--mfu is a share of the peak, such as 0.45, not {mfu}")
    layout, train = Layout(recipe, gpus), recipe.train
    require(gpus % layout.shards == 0, f"train.shard_size ({layout.shards}) must divide the number of GPUs ({gpus})")
    recipe.check_ranks(gpus)
    flops, speed = flops_per_token(recipe.model, recipe.data.seq_len).total, mfu * GPUS[gpu].tflops * 1e12
    usable = usable_bytes(GPUS[gpu].gib * GIB)
    if train.micro_batch_size == "auto":
        layout = layout.changed(micro_batch_size=best_micro_batch(layout, usable))
    micro_batches, rows = micro_batch_rows(layout.recipe.train, gpus)
    muon_seconds = _muon_seconds(layout, speed)
    gpu_seconds, host_seconds = micro_batches * rows * layout.tokens_a_row * flops / speed, _host_seconds(layout)
    step_seconds = max(gpu_seconds, host_seconds) + muon_seconds
    memory = memory_by_part(layout)
    communication, fits = _communication(layout), total(memory) <= usable

    advice = [] if fits else [_how_to_fit(layout, usable)]
    if host_seconds > gpu_seconds:
        advice.append(
            f"It is host-bound: launching a step takes about {host_seconds:.2g} s, and the GPU's work "
            f"{gpu_seconds:.2g} s. To keep the GPU busy, {_how_to_keep_busy(layout, usable)}."
        )
    if (padding := 1 - train.batch_size / (micro_batches * rows * gpus // train.context_parallel)) > 0.05:
        advice.append(f"{padding:.0%} of the work is padding: train.batch_size ({train.batch_size}) divides unevenly.")
    if muon_seconds > 0.03 * step_seconds and layout.shards < gpus:
        advice.append("Every replica repeats Muon's work: raise train.shard_size.")
    if recipe.data.mask_documents and not recipe.data.pairs:
        advice.append("FLOPs and times are for rows of one document each. Shorter documents cost less attention.")
    if recipe.model.parts:
        advice += flops_per_token(recipe.model, recipe.data.seq_len).caveats
    steps = train.steps - train.start_step
    return Plan(
        parameters=parameter_count(recipe.model),
        flops_per_token=flops,
        tokens=steps * recipe.tokens_a_step,
        micro_batches=micro_batches,
        micro_batch_size=rows,
        memory=memory,
        usable_memory=usable,
        fits=fits,
        communication=communication,
        host_seconds=host_seconds,
        step_seconds=step_seconds,
        muon_share=muon_seconds / step_seconds,
        gpu_hours=steps * step_seconds * gpus / 3600,
        advice=advice,
    )
