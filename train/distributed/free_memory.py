"""Fits a run to the memory that is really free on its GPUs.

NCCL allocates gigabytes outside PyTorch's allocator, and only when a connection is first used. Muon's first all-to-all
would come after the backward pass has filled the GPU, so every process group communicates before anything is measured.
"""

from typing import Any

import torch
import torch.distributed as dist

from ...settings import require
from ..config import TrainConfig
from ..recipe import TrainRecipe
from .fitting import Budget, choose_layout, how_to_fit
from .hardware import Gpu, known_gpu
from .layout import Layout
from .memory import GIB, memory_by_part, nccl_bytes, total
from .ranks import Ranks

#: NCCL picks an algorithm by the size of a message, and each algorithm has connections of its own.
MESSAGE_VALUES = (2**10, 2**17, 2**25)
#: A card that `GPUS` does not list is taken to have this many TFLOP/s, and no NVLink.
UNLISTED_TFLOPS = 150


def _warm_up(group: Any, device: torch.device, with_all_to_all: bool) -> None:
    """Run each kind of collective that training uses on a process group."""
    ranks = dist.get_world_size(group)
    for values in MESSAGE_VALUES if ranks > 1 else ():
        own = torch.zeros(-(-values // ranks), device=device)
        whole = own.repeat(ranks, 1)
        dist.all_reduce(whole, group=group)
        dist.all_gather(list(whole), own, group=group)
        dist.reduce_scatter(own, list(whole), group=group)
        if with_all_to_all:
            dist.all_to_all_single(torch.empty_like(whole), whole, [1] * ranks, [1] * ranks, group)


def _free_memory(ranks: Ranks, nccl: float = 0) -> Budget:
    """Measure the job's fullest GPU. The budget will take `nccl` off for NCCL, so that is added back here."""
    is_native = torch.cuda.get_allocator_backend() == "native"  # cudaMallocAsync has no snapshots
    expandable = is_native and torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]
    torch.cuda.synchronize(ranks.device)
    torch.cuda.empty_cache()
    free, can_expand = zip(*ranks.gather((torch.cuda.mem_get_info(ranks.device)[0], expandable)), strict=True)
    return Budget(min(free) + nccl, all(can_expand))


def _measured_budget(layout: Layout, ranks: Ranks) -> Budget:
    """Arrange the ranks as the layout says, and measure what they have left once NCCL has all its buffers."""
    ranks.shard_over(layout.shards)
    _warm_up(dist.group.WORLD, ranks.device, with_all_to_all=False)
    _warm_up(ranks.mesh.get_group("replica"), ranks.device, with_all_to_all=False)
    _warm_up(ranks.shard_group, ranks.device, with_all_to_all=bool(layout.sizes.muon_shapes))
    if ranks.context_group is not None:
        _warm_up(ranks.context_group, ranks.device, with_all_to_all=True)
    return _free_memory(ranks, nccl_bytes(layout))


def fit_to_gpus(recipe: TrainRecipe, ranks: Ranks, must_fit: bool) -> TrainConfig:
    """Return the train section with its sharding and micro-batch size resolved, and arrange the ranks to match.

    With `must_fit`, a `micro_batch_size` of `auto` is refused if not even one sequence fits.
    """
    unlisted = Gpu(UNLISTED_TFLOPS, 0, torch.cuda.get_device_capability(ranks.device)[0])
    gpu = ranks.from_leader(lambda: known_gpu(ranks.device) or unlisted)
    layout = Layout(recipe, ranks.world, "cuda", gpu, ranks.node_size)
    # NCCL's buffers depend on the groups, so the size of those is chosen from an estimate, and the rest afterwards.
    expected = choose_layout(layout, _free_memory(ranks))
    for shards in dict.fromkeys([expected.shards, layout.shards]):
        budget = _measured_budget(grouped := layout.changed(shard_size=shards), ranks)
        if budget.fits(chosen := choose_layout(grouped, budget)):
            return chosen.recipe.train
        if shards < layout.shards:
            ranks.destroy_mesh()
    with ranks.together():
        require(
            not (must_fit and recipe.train.micro_batch_size == "auto"),
            f"the GPU is out of memory even with one sequence at a time: that needs about "
            f"{total(memory_by_part(chosen)) / GIB:.1f} GiB, and {max(budget.usable(chosen), 0) / GIB:.1f} GiB are "
            f"free for tensors. {how_to_fit(chosen, budget)} To try it as it is, set train.micro_batch_size=1",
        )
    return chosen.recipe.train
