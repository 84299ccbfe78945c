"""Mean-pooling of whole chunks, fused with a layer norm.

The norm's gain and bias are left to the caller, which can usually fold them into a route.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import operator, uses_triton, wide_dtype, widen


def whole_chunks(states: Tensor, chunk: int) -> Tensor:
    """[B, T, ...] -> [B, T // chunk, chunk, ...], without the ragged tail."""
    count = states.shape[1] // chunk
    return states[:, : count * chunk].unflatten(1, (count, chunk))


def pool_norm_definition(states: Tensor, chunk: int, eps: float) -> Tensor:
    return F.layer_norm(whole_chunks(states, chunk).mean(2), states.shape[-1:], eps=eps)


def pool_norm(states: Tensor, chunk: int, eps: float) -> Tensor:
    """[B, T, D] -> [B, T // chunk, D]. Saves only its result and one number a chunk."""
    return _PoolNorm.apply(states, chunk, eps)


def _outputs(states: Tensor, chunk: int, eps: float) -> tuple[Tensor, Tensor]:
    batch, length, width = states.shape
    rows = (batch, length // chunk)
    return states.new_empty(*rows, width), states.new_empty(*rows, 1, dtype=wide_dtype(states))


@operator(_outputs)
def _pool_norm(states: Tensor, chunk: int, eps: float) -> tuple[Tensor, Tensor]:
    if uses_triton(states.device):
        from . import pool_triton

        normed, rstd = _outputs(states, chunk, eps)
        pool_triton.forward(states.contiguous(), normed, rstd, chunk, eps)
        return normed, rstd
    pooled = whole_chunks(states, chunk).mean(2, dtype=wide_dtype(states))
    normed, _, rstd = torch.native_layer_norm(pooled, pooled.shape[-1:], None, None, eps)
    return normed.to(states.dtype), rstd


def _state_grad(grad: Tensor, normed: Tensor, rstd: Tensor, chunk: int, length: int) -> Tensor:
    return normed.new_empty(normed.shape[0], length, normed.shape[2])


@operator(_state_grad)
def _pool_norm_backward(grad: Tensor, normed: Tensor, rstd: Tensor, chunk: int, length: int) -> Tensor:
    result = _state_grad(grad, normed, rstd, chunk, length)
    if length % chunk:
        result[:, normed.shape[1] * chunk :] = 0
    if uses_triton(grad.device):
        from . import pool_triton

        pool_triton.backward(grad.contiguous(), normed, rstd, result, chunk)
        return result
    grad, normed = widen(grad), widen(normed)
    centred = grad - grad.mean(-1, keepdim=True)
    centred.addcmul_(normed, (grad * normed).mean(-1, keepdim=True), value=-1).mul_(rstd / chunk)
    whole_chunks(result, chunk).copy_(centred.unsqueeze(2))
    return result


class _PoolNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, chunk: int, eps: float) -> Tensor:
        ctx.chunk, ctx.length = chunk, states.shape[1]
        normed, rstd = _pool_norm(states, chunk, eps)
        ctx.save_for_backward(normed, rstd)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _pool_norm_backward(grad, *ctx.saved_tensors, ctx.chunk, ctx.length), None, None
