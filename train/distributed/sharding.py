"""Recomputation, compilation, mixed precision and FSDP2, applied to a model from outside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ...errors import InputError, is_debugging
from ...model.block import Block
from ...model.routes import Rescaling
from ...model.storage.checkpoint import shard_rows
from ...model.storage.loading import placement
from ..config import TrainConfig
from .compute_weights import ComputeWeights
from .ranks import Ranks

#: The most weights that blocks bring into one unit of FSDP, unless one block has more.
UNIT_VALUES = 2**26
#: Inductor would check every tensor's strides and alignment at every call, in Python. Only debugging leaves that on.
UNCHECKED = {"size_asserts": False, "alignment_asserts": False}
#: Inductor then starts each all-to-all of context parallelism as early as it can, and waits for it as late.
OVERLAPPED = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}


def compute_dtype(config: TrainConfig, device: torch.device) -> torch.dtype:
    return placement(device, None if config.precision == "auto" else config.precision)[1]


def uses_fsdp(config: TrainConfig, world: int, is_narrow: bool) -> bool:
    """On one rank, all that FSDP can save is the memory of a whole narrow copy of the weights."""
    return world > 1 or (bool(config.reshard) and is_narrow)


def blocks_of(model: nn.Module) -> list[Block]:
    return [module for module in model.modules() if isinstance(module, Block)]


def _keep_narrow(widths: tuple[int, ...], _: object, op: Any, *args: Any, **__: Any) -> CheckpointPolicy:
    """Keeps what is slow to compute and small to hold: attention, and all matmuls but the feed-forward's wide ones.

    A float8 matmul comes here as `mm` too, before torchao turns it into a scaled one.
    """
    narrow_matmul = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and args[-1].shape[1] in widths
    keep = narrow_matmul or "attention" in str(op) or "attn" in str(op)
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def _recomputed(block: Block, options: dict[str, Any], *args: Any) -> Tensor:
    return checkpoint(type(block).forward, block, *args, use_reentrant=False, **options)


def compile_and_recompute(
    model: nn.Module, recompute: str = "none", compiled: bool = False, backend: Any = None, overlap: bool = False
) -> None:
    """Replaces each block's `forward`, which leaves names as they are and FSDP's hooks outside the graph."""
    blocks = blocks_of(model)
    # Only a block of the user's may draw random numbers.
    options: dict[str, Any] = {"preserve_rng_state": "block" in blocks[0].config.parts}
    if recompute == "selective":
        config = blocks[0].config
        policy = partial(_keep_narrow, (config.width, config.query_width, config.key_width))
        options["context_fn"] = partial(create_selective_checkpoint_contexts, policy)
    if compiled:
        # Blocks share graphs: one for each length, kind of attention, and training or validation.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
    inductor = {**({} if is_debugging() else UNCHECKED), **(OVERLAPPED if overlap else {})}
    compiler: dict[str, Any] = {"backend": backend} if backend else {"options": inductor}
    for block in blocks:
        function, arguments = (type(block).forward, ()) if recompute == "none" else (_recomputed, (options,))
        runner: Any = torch.compile(function, dynamic=False, **compiler) if compiled else function
        block.forward = partial(runner, block, *arguments)  # type: ignore[method-assign]
    for module in model.modules() if compiled else ():
        if isinstance(module, Rescaling):
            module.halves = [torch.compile(half, dynamic=False, **compiler) for half in module.halves]


def blocks_a_unit(block_values: float) -> int:
    """FSDP costs the host as much for a small unit as for a large one, so small blocks share one."""
    return max(int(UNIT_VALUES // block_values), 1)


def _units(model: Any) -> Iterator[tuple[str | None, list[Any]]]:
    """Yield FSDP's units in the order in which they run. A unit of blocks comes with the name of its stack."""
    for path, module in model.named_modules():
        if (module is model.embed or module is model.head) and not model.config.tie_embeddings:
            yield None, [module]
        elif isinstance(module, nn.ModuleList) and (blocks := [each for each in module if isinstance(each, Block)]):
            size = blocks_a_unit(sum(each.numel() for each in blocks[0].parameters()))
            yield from ((path.partition(".")[0], blocks[start : start + size]) for start in range(0, len(blocks), size))


def shard(model: Any, ranks: Ranks, config: TrainConfig) -> None:
    """Blocks, the embedding and the head are in units of their own; the root has routes, norms and a tied embedding."""
    policy = MixedPrecisionPolicy(compute_dtype(config, ranks.device), torch.float32, cast_forward_inputs=False)
    units = list(_units(model))
    for stack, unit in units:
        # The head's backward pass follows at once, and the embedding's needs no weights.
        reshard = stack is not None and config.reshards(stack)
        fully_shard(unit, mesh=ranks.mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=ranks.mesh, mp_policy=policy, reshard_after_forward=False)
    for (_, unit), (_, following) in pairwise(units):  # backward prefetching is FSDP's default
        unit[0].set_modules_to_forward_prefetch(following[:1])
    # A micro-batch starts with the block that the one before ended with, so that stays gathered in between. Gathering
    # it again would have to wait for the last reduce-scatter, as one communicator does both.
    first_block = next(unit for stack, unit in units if stack)
    kept = (unit for stack, unit in units if unit is first_block or not (stack and config.reshards(stack)))
    model.kept_gathered = [model, *(unit[0] for unit in kept)]


def prepare(model: nn.Module, ranks: Ranks, config: TrainConfig) -> None:
    """Turns a model on the meta device into shards on this rank's device, with undefined values."""
    compile_and_recompute(model, config.recompute, config.compiles_on(ranks.device.type), overlap=bool(ranks.piece))
    dtype = compute_dtype(config, ranks.device)
    for parameter in model.parameters():
        if not parameter.requires_grad:  # with no updates to gather, it need be no wider than the arithmetic
            parameter.data = parameter.data.to(dtype)
    if uses_fsdp(config, ranks.world, dtype != torch.float32):
        shard(model, ranks, config)
    model.to_empty(device=ranks.device)
    if dtype != torch.float32 and not isinstance(model, FSDPModule):
        model.compute_weights = ComputeWeights(model, dtype)  # type: ignore[assignment]


@contextmanager
def micro_batch(model: Any, is_last: bool) -> Iterator[None]:
    """Around a forward and backward pass. After the last, the model's own weights have the step's gradients."""
    if isinstance(model, FSDPModule):
        # Gradients are reduce-scattered every time, as whole ones would not fit; replicas meet only once.
        model.set_requires_all_reduce(is_last)
        model.set_is_last_backward(is_last)  # only the last pass waits for its reductions to finish
        for unit in model.kept_gathered:  # type: ignore[attr-defined]
            unit.set_reshard_after_backward(is_last, recurse=False)
    yield
    if copies := getattr(model, "compute_weights", None):
        copies.add_gradients()
        if is_last:
            copies.put_back()


@contextmanager
def measuring(model: nn.Module) -> Iterator[None]:
    """Around forward passes with no backward pass, which leave gathered or narrow weights in place of the model's."""
    with torch.no_grad():
        model.eval()
        yield
        model.train()
    if copies := getattr(model, "compute_weights", None):
        copies.put_back()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def local(tensor: Tensor) -> Tensor:
    """This rank's rows."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


@torch.no_grad()
def whole_copy(model: nn.Module, empty: nn.Module, dtype: torch.dtype, ranks: Ranks) -> nn.Module:
    """Fills a model of the same build, on the meta device, with all of the weights."""
    with ranks.together():
        try:
            empty.to(dtype).to_empty(device=ranks.device)
            # As much as gathering a tensor takes: a rank that failed in the middle of that would hang the others.
            torch.empty(2 * max(each.numel() for each in empty.parameters()), dtype=dtype, device=ranks.device)
        except torch.OutOfMemoryError:
            raise InputError("a whole copy of the model does not fit the GPU") from None
    for name, parameter in model.named_parameters():
        narrow = parameter.to(dtype)
        empty.get_parameter(name).copy_(narrow.full_tensor() if isinstance(narrow, DTensor) else narrow)
    return empty.eval()


@torch.no_grad()
def fill_shards(
    tensors: Iterator[tuple[str, Tensor]], rows: Callable[[str, Any, int, int], Tensor], ranks: Ranks
) -> None:
    """Each rank reads only the rows that it holds."""
    for name, tensor in tensors:
        local(tensor).copy_(rows(name, tensor.shape, *shard_rows(len(tensor), ranks.shard, ranks.shards)))
