"""Settles what a recipe leaves to the machine. Sizes and instruction sets decide, and never a timing."""

import shutil
from dataclasses import replace

import torch

from ...kernels.cpp import compiler
from ...model.storage.loading import placement
from ...model.storage.manifest import Manifest
from ...settings import require
from ..config import TrainConfig
from ..recipe import TrainRecipe
from .hardware import cpu_has_bf16
from .memory import Layout, best_micro_batch, usable_bytes
from .ranks import Ranks

#: In a narrower model, the casts to and from bf16 cost a CPU what its matmuls save.
CPU_BF16_WIDTH = 256
#: A CPU gains nothing from more tokens at once, and its memory is seldom the run's alone.
CPU_MICRO_BATCH_TOKENS = 4096


def precision_for(recipe: TrainRecipe, device: torch.device, stored: Manifest | None = None) -> str:
    """`stored` is the manifest of a resumed run, which goes on as it began while it stays on that kind of device."""
    if recipe.train.precision != "auto":
        return recipe.train.precision
    if stored is not None and device.type in stored.precision:
        return stored.precision[device.type]
    if device.type == "cpu":
        return "bf16" if cpu_has_bf16() and recipe.model.width >= CPU_BF16_WIDTH else "float32"
    return "bf16" if placement(device, None)[1] == torch.bfloat16 else "float32"


def _micro_batch_size(recipe: TrainRecipe, ranks: Ranks) -> int:
    if ranks.device.type == "cpu":
        return max(CPU_MICRO_BATCH_TOKENS // Layout(recipe, ranks.world).tokens_a_row, 1)
    smallest = min(ranks.gather(torch.cuda.get_device_properties(ranks.device).total_memory))
    return best_micro_batch(Layout(recipe, ranks.world), usable_bytes(smallest))


def settle(recipe: TrainRecipe, ranks: Ranks, stored: Manifest | None = None) -> TrainConfig:
    """The recipe's train section with no `auto` left in it, the same on all ranks."""
    config = replace(recipe.train, precision=ranks.from_leader(lambda: precision_for(recipe, ranks.device, stored)))
    with ranks.together():
        if ranks.device.type == "cpu" and config.compile:
            require(
                shutil.which(compiler()[0]), "train.compile=true on a CPU needs a C++ compiler: install g++, or set CXX"
            )
    if config.micro_batch_size == "auto":
        config.micro_batch_size = _micro_batch_size(replace(recipe, train=config), ranks)
    return config
