"""Programs that call `train`. New processes must be able to import them."""

import os

import torch
import torch.distributed as dist

from ncp.train.loop import train


def train_in_own_process_group(recipes, rendezvous):
    """Return a sum over the program's own group after training, and how many groups are left."""
    rank, world = int(os.environ.pop("RANK", 0)), int(os.environ.pop("WORLD_SIZE", 1))
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=world)
    try:
        for recipe in recipes:
            train(recipe)
        dist.all_reduce(total := torch.ones(()))
        return total.item(), len(dist.distributed_c10d._world.pg_map)
    finally:
        dist.destroy_process_group()
