"""What each rank of `ncp submit --check` runs: `python -m ncp.launch.slurm.preflight (devices | steps) RECIPE`."""

import socket
import sys
import time
from dataclasses import replace

import torch
import torch.distributed as dist

from ...errors import InputError
from ...kernels.backend import using_kernels
from ...kernels.check import check_kernels
from ...model.storage.loading import dtype_of
from ...settings import require
from ...train.distributed.hardware import synchronise
from ...train.distributed.ranks import Ranks, join_ranks
from ...train.distributed.tuning import precision_for
from ...train.loop import train
from ...train.monitoring.reporting import say
from ...train.trainer import kernel_sizes
from ..config import Recipe
from ..recipe import load_recipe

STEPS = 2


def _try_collectives(ranks: Ranks) -> float:
    """Checks the four that training uses, and returns the all-reduce's bus bandwidth in bytes a second."""
    world, device = ranks.world, ranks.device
    size = (2**26 if device.type == "cuda" else 2**18) // world
    numbers = torch.arange(world, dtype=torch.float32, device=device).repeat_interleave(size)
    mine = torch.full_like(numbers, ranks.rank)
    gathered, exchanged, scattered = torch.empty_like(numbers), torch.empty_like(numbers), numbers.new_empty(size)
    dist.all_gather(list(gathered.chunk(world)), mine[:size])
    dist.all_to_all_single(exchanged, mine)
    dist.reduce_scatter(scattered, list(numbers.chunk(world)))
    times = []
    for _ in range(3):
        summed = mine.clone()
        synchronise(device)
        start = time.perf_counter()
        dist.all_reduce(summed)
        synchronise(device)
        times.append(time.perf_counter() - start)
    right = {
        "all-gather": gathered == numbers,
        "all-to-all": exchanged == numbers,
        "reduce-scatter": scattered == world * ranks.rank,
        "all-reduce": summed == sum(range(world)),
    }
    with ranks.together():
        for name, each in right.items():
            require(each.all(), f"{name} gave wrong values to rank {ranks.rank} on {socket.gethostname()}")
    return 2 * (world - 1) / world * mine.nbytes / min(times)


def try_devices(recipe: Recipe) -> None:
    with join_ranks(recipe.train.shard_size, recipe.train.timeout_minutes) as ranks:
        # The data has not been opened yet, so the vocabulary may be unknown.
        sizes = kernel_sizes(
            replace(recipe.model, vocab_size=recipe.model.vocab_size or 1009), recipe.data.mask_documents
        )
        with ranks.together():
            try:
                with using_kernels(recipe.train.kernels):
                    check_kernels(sizes, ranks.device, dtype_of(precision_for(recipe, ranks.device)))
            except InputError as error:
                raise InputError(f"rank {ranks.rank} on {socket.gethostname()}: {error}") from None
        bandwidth = _try_collectives(ranks)
        if ranks.is_leader:
            say(f"Kernels match their definitions on {ranks.world} {ranks.device.type} rank(s).")
            say(f"Collectives give the right values; all-reduce runs at {bandwidth / 1e9:.3g} GB/s of bus bandwidth.")


def main(part: str, recipe: str) -> None:
    try:
        if part == "devices":
            try_devices(load_recipe(recipe))
        else:
            train(load_recipe(recipe), most_steps=STEPS)
    except InputError as error:
        sys.exit(2 if error.reported_elsewhere else f"error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
