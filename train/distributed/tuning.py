"""Resolves what a recipe leaves to the machine. Sizes, memory and instruction sets decide, and never a timing."""

import shutil
from dataclasses import replace
from functools import cache

import torch

from ...kernels.cpp import compiler
from ...model.cost import parameter_count
from ...model.storage.loading import placement
from ...model.storage.manifest import Manifest
from ...settings import require
from ..config import TrainConfig
from ..recipe import TrainRecipe
from .free_memory import fit_to_gpus
from .hardware import cpu_has_bf16
from .ranks import Ranks

#: In a narrower model, the casts to and from bf16 cost a CPU what its matmuls save. Compilation fuses those casts.
CPU_BF16_WIDTH, CPU_COMPILED_BF16_WIDTH = 256, 64
#: A CPU compiles a run in which tokens x width is at least this for each thread: in float32, and with bf16, where
#: compiling saves more. docs/performance.md derives them.
CPU_COMPILED_VALUES, CPU_COMPILED_BF16_VALUES = 3e8, 7.5e7
#: A CPU gains nothing from more tokens at once, and its memory is seldom the run's alone.
CPU_MICRO_BATCH_TOKENS = 4096
#: A CPU rank keeps the whole model gathered if it has no more parameters than this, which take 1 GiB in float32.
CPU_GATHERED_PARAMETERS = 2**28


def compiling_pays(recipe: TrainRecipe, threads: int) -> bool:
    """Return True if a CPU run on this many threads in all saves more time by compiling than it spends on it.

    Compilation saves element-wise work, which grows with the tokens and the width. The depth is left out, so that
    models that are compared on the same tokens get the same answer. Padded pairs have too many shapes, and a user's
    parts or emulated float8 may not compile at all.
    """
    train = recipe.train
    is_suitable = train.kernels == "auto" and not (recipe.data.pairs or recipe.model.parts or train.float8)
    tokens = (train.steps - train.start_step) * recipe.tokens_a_step
    takes_bf16 = precision_for(replace(recipe, train=replace(train, compile=True)), torch.device("cpu")) == "bf16"
    least = CPU_COMPILED_BF16_VALUES if takes_bf16 and cpu_has_bf16() else CPU_COMPILED_VALUES
    return is_suitable and tokens * recipe.model.width / threads >= least


@cache
def cpu_can_compile() -> bool:
    """Return True if Inductor can build a kernel here, which takes a C++ compiler, OpenMP and Python's headers."""
    if not shutil.which(compiler()[0]):
        return False
    try:
        torch.compile(lambda x: x.exp().sum(), dynamic=False)(torch.zeros(64))
    except torch._dynamo.exc.TorchDynamoException:
        return False
    return True


def _compiles(recipe: TrainRecipe, ranks: Ranks, stored: Manifest | None) -> bool:
    train = recipe.train
    if ranks.device.type != "cpu" or train.compile is False:
        return train.compiles_on(ranks.device.type)
    if train.compile:
        with ranks.together():
            require(
                shutil.which(compiler()[0]), "train.compile=true on a CPU needs a C++ compiler: install g++, or set CXX"
            )
        return True
    if stored is not None and "cpu" in stored.precision:
        is_wanted = stored.compiled and train.kernels == "auto"
    else:
        is_wanted = compiling_pays(recipe, round(ranks.total(torch.get_num_threads())[0]))
    return is_wanted and all(ranks.gather(cpu_can_compile()))


def precision_for(recipe: TrainRecipe, device: torch.device, stored: Manifest | None = None) -> str:
    """`stored` is the manifest of a resumed run, which goes on as it began while it stays on that kind of device."""
    if recipe.train.precision != "auto":
        return recipe.train.precision
    if stored is not None and device.type in stored.precision:
        return stored.precision[device.type]
    if device.type == "cpu":
        narrowest = CPU_COMPILED_BF16_WIDTH if recipe.train.compile else CPU_BF16_WIDTH
        return "bf16" if cpu_has_bf16() and recipe.model.width >= narrowest else "float32"
    return "bf16" if placement(device, None)[1] == torch.bfloat16 else "float32"


def resolve_arithmetic(recipe: TrainRecipe, ranks: Ranks, stored: Manifest | None) -> TrainRecipe:
    """Return the recipe with `train.compile` and `train.precision` resolved, the same on all ranks."""
    recipe = replace(recipe, train=replace(recipe.train, compile=_compiles(recipe, ranks, stored)))
    precision = ranks.from_leader(lambda: precision_for(recipe, ranks.device, stored))
    return replace(recipe, train=replace(recipe.train, precision=precision))


def resolve_layout(recipe: TrainRecipe, ranks: Ranks, must_fit: bool) -> TrainConfig:
    """Return the train section with its sharding and micro-batch size resolved, and arrange the ranks to match."""
    ranks.share_rows(recipe.train.context_parallel)
    if ranks.device.type == "cuda":
        return fit_to_gpus(recipe, ranks, must_fit)
    config = replace(recipe.train, shard_size=recipe.train.shards_among(ranks.world))
    ranks.shard_over(recipe.train.shards_among(ranks.world))
    if config.reshard == "auto":
        config.reshard = parameter_count(recipe.model) > CPU_GATHERED_PARAMETERS
    if config.micro_batch_size == "auto":
        tokens_a_row = -(-recipe.data.seq_len // config.context_parallel)
        config.micro_batch_size = max(CPU_MICRO_BATCH_TOKENS // tokens_a_row, 1)
    return config
