"""What a recipe will cost on some GPUs, and what to change if it does not fit them."""

from dataclasses import dataclass

from ...kernels import flash
from ...model.cost import flops_per_token
from ...settings import check_gpus, one_of, require
from ...train.distributed import step_time as timing
from ...train.distributed.fitting import Budget, as_typed, best_micro_batch, choose_layout, how_to_fit, shard_sizes
from ...train.distributed.hardware import GPUS
from ...train.distributed.layout import Layout
from ...train.distributed.memory import CONTEXT_GIB, GIB, LIBRARIES_GIB, Parts, memory_by_part, nccl_bytes
from ...train.micro_batches import micro_batch_rows
from ...train.recipe import TrainRecipe

#: The plan names a layout, a wait or a slower network only if it changes the step time by at least this share.
WORTH_SAYING = 0.1
FASTEST_NETWORK = 1e6


@dataclass(frozen=True)
class Plan:
    parameters: int
    flops_per_token: float
    tokens: int
    #: The values of `train.shard_size` and `train.reshard` that a new run takes.
    shard_size: int
    reshard: bool | str
    micro_batches: int
    micro_batch_size: int
    #: Bytes on one GPU at the step's peak, by part.
    memory: Parts
    usable_memory: float
    fits: bool
    #: Bytes into one GPU in one step, by purpose.
    communication: Parts
    #: Gb/s into each node.
    network: float
    #: What the traffic of the forward and backward passes adds to the step.
    communication_seconds: float
    #: What the host needs to launch a step. The GPU waits for it if that is longer than its own work.
    host_seconds: float
    step_seconds: float
    muon_share: float
    gpu_hours: float
    advice: list[str]
    assumptions: list[str]


def _how_to_keep_busy(layout: Layout, usable: float) -> str:
    micro_batches, _ = micro_batch_rows(layout.recipe.train, layout.world)
    largest = layout.changed(micro_batch_size=best_micro_batch(layout, usable))
    if micro_batch_rows(largest.recipe.train, layout.world)[0] < micro_batches:
        return "set train.micro_batch_size=auto"
    if micro_batches > 1:
        return "make room for larger micro-batches"
    return "raise train.batch_size" + (", or use fewer GPUs" if layout.world > 1 else "")


def _faster_sharding(asked: Layout, budget: Budget, network: float, mfu: float, seconds: float) -> list[str]:
    """Name the sharding that is fastest on this network, if a step then takes clearly less than `seconds`."""
    layouts = (choose_layout(asked.changed(shard_size=size, reshard="auto"), budget) for size in shard_sizes(asked))
    times = [(timing.step_time(each, network, mfu).total, each) for each in layouts if budget.fits(each)]
    least, fastest = min(times, key=lambda each: each[0], default=(seconds, asked))
    if least > (1 - WORTH_SAYING) * seconds:
        return []
    keys = as_typed({"shard_size": fastest.shards, "reshard": fastest.recipe.train.reshard})
    return [f"With {keys}, a step would take about {least:.3g} s."]


def _other_advice(layout: Layout) -> list[str]:
    recipe, train, advice = layout.recipe, layout.recipe.train, []
    micro_batches, rows = micro_batch_rows(train, layout.world)
    if (padding := 1 - train.batch_size / (micro_batches * rows * layout.world // train.context_parallel)) > 0.05:
        advice.append(f"{padding:.0%} of the work is padding: train.batch_size ({train.batch_size}) divides unevenly.")
    if recipe.data.mask_documents and not recipe.data.pairs:
        advice.append("FLOPs and times are for rows of one document each. Shorter documents cost less attention.")
    if layout.value_bytes == 2 and train.kernels == "auto":
        windowed = recipe.has_windows or recipe.data.mask_documents
        advice += flash.advice(layout.gpu.generation, recipe.model.head_size, windowed)
    if recipe.model.parts:
        advice += flops_per_token(recipe.model, recipe.data.seq_len).caveats
    return advice


def _assumptions(layout: Layout, mfu: float, network: float, is_network_given: bool) -> list[str]:
    lines = [f"The GPU computes at {mfu:.0%} of its peak while it waits for nothing (--mfu)."]
    if layout.world > 1:
        link = "NVLink" if layout.gpu.nvlink else "PCIe"
        lines.append(
            f"A node has {layout.node} GPU(s) (launch.gpus), joined by {link} at {timing.link_speed(layout):g} GB/s."
        )
    if layout.world > layout.node:
        lines.append(f"The network carries {network:,g} Gb/s into each node (--network).")
        slow = timing.step_time(layout, timing.ORDINARY_NETWORK, mfu).total
        if not is_network_given and slow > (1 + WORTH_SAYING) * timing.step_time(layout, network, mfu).total:
            lines[-1] += f" At {timing.ORDINARY_NETWORK:g} Gb/s, a step would take {slow:.3g} s."
    if layout.world > 1:
        lines.append(
            f"Traffic that overlaps computation costs {timing.INTERFERENCE:.0%} of its time. Latency is not counted."
        )
    nccl = f"NCCL takes {nccl_bytes(layout) / GIB:.1f} GiB, " if layout.world > 1 else ""
    lines.append(f"{nccl}CUDA takes {CONTEXT_GIB + LIBRARIES_GIB:g} GiB, and nothing else uses the GPU.")
    return [*lines, "The host launches kernels as fast as a 2.4 GHz EPYC."]


def make_plan(
    recipe: TrainRecipe, gpus: int, gpu: str, mfu: float, network: float | None = None, node_size: int = 8
) -> Plan:
    """`network` is in Gb/s into each node; None stands for what is usual with that GPU."""
    one_of("--gpu", gpu, *GPUS)
    check_gpus(gpus)
    require(0 < mfu <= 1, f"--mfu is a share of the peak, such as 0.45, not {mfu}")
    require(
        network is None or 1e-3 <= network <= FASTEST_NETWORK,
        f"--network is the Gb/s into one node, such as 100 or 3200, not {network}",
    )
    asked = Layout(recipe, gpus, "cuda", GPUS[gpu], node_size)
    require(gpus % asked.shards == 0, f"train.shard_size ({asked.shards}) must divide the number of GPUs ({gpus})")
    recipe.check_ranks(gpus)
    budget = Budget((GPUS[gpu].gib - CONTEXT_GIB) * GIB)
    layout = choose_layout(asked, budget)
    speed, train = network or timing.usual_network(layout), layout.recipe.train
    time, fits = timing.step_time(layout, speed, mfu), budget.fits(layout)

    advice = [] if fits else [how_to_fit(layout, budget)]
    if time.host > time.compute + time.waiting:
        remedy = _how_to_keep_busy(layout, budget.usable(layout))
        advice.append(
            f"It is host-bound: launching a step takes about {time.host:.2g} s, and the GPU's work "
            f"{time.compute + time.waiting:.2g} s. To keep the GPU busy, {remedy}."
        )
    elif time.waiting > WORTH_SAYING * time.total:
        advice.append(f"The GPUs wait for communication during {time.waiting / time.total:.0%} of a step.")
    if fits and gpus > 1:
        advice += _faster_sharding(asked, budget, speed, mfu, time.total)
    steps = train.steps - train.start_step
    micro_batches, rows = micro_batch_rows(train, gpus)
    return Plan(
        parameters=layout.sizes.parameters,
        flops_per_token=layout.sizes.flops_per_token,
        tokens=steps * recipe.tokens_a_step,
        shard_size=layout.shards,
        reshard=train.reshard,
        micro_batches=micro_batches,
        micro_batch_size=rows,
        memory=memory_by_part(layout),
        usable_memory=budget.usable(layout),
        fits=fits,
        communication=timing.traffic(layout),
        network=speed,
        communication_seconds=time.waiting,
        host_seconds=time.host,
        step_seconds=time.total,
        muon_share=time.muon / time.total,
        gpu_hours=steps * time.total * gpus / 3600,
        advice=advice + _other_advice(layout),
        assumptions=_assumptions(layout, mfu, speed, network is not None),
    )
