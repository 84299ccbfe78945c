"""`ops.py` in PyTorch's own operations, for a machine with neither Triton nor a C++ compiler."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import widen
from .definition import Routing, spread

NAME = "PyTorch"


def _weighted_sum(states: list[Tensor], weights: Tensor) -> Tensor:
    first, *columns = weights.split(1, -1)
    total = states[0] * first
    for state, column in zip(states[1:], columns, strict=True):
        total.addcmul_(state, column)
    return total


def _as_read(sources: list[Tensor], moments: Tensor | None, rate: int, length: int) -> list[Tensor]:
    if moments is not None:
        sources = [(source - mean).mul_(rstd) for source, (mean, rstd) in zip(sources, moments, strict=True)]
    return [spread(source, rate, length) for source in sources]


def route(
    x: Tensor,
    sources: list[Tensor],
    moments: Tensor | None,
    rate: int,
    first: Tensor | None,
    second: Tensor,
    static: Tensor | None,
    softmax: bool,
    scale: Tensor | None,
    shift: Tensor,
    out: Tensor,
    hidden: Tensor,
    weights: Tensor,
) -> None:
    if first is not None:
        hidden.copy_(F.linear(x, first))
        weights.copy_(Routing(x, first, second, static, softmax).weights_from(hidden))
    total = _weighted_sum(_as_read(sources, moments, rate, x.shape[1]), weights)
    out.copy_(total if scale is None else total.mul_(scale).add_(x).add_(shift))


def route_backward(
    grad: Tensor,
    base: Tensor | None,
    x: Tensor,
    sources: list[Tensor],
    moments: Tensor | None,
    rate: int,
    hidden: Tensor,
    weights: Tensor,
    first: Tensor | None,
    second: Tensor,
    softmax: bool,
    scale: Tensor | None,
    by_x: Tensor,
    by_first: Tensor,
    by_tail: Tensor,
    by_channel: Tensor,
) -> None:
    states, grad = _as_read(sources, moments, rate, grad.shape[1]), widen(grad)
    if scale is not None:
        torch.stack([_weighted_sum(states, weights).mul_(grad).sum((0, 1)), grad.sum((0, 1))], out=by_channel)
        grad = grad * scale
    if first is None:
        return
    by_logit = torch.stack([(grad * state).sum(-1) for state in states], -1)
    if softmax:
        by_logit = weights * (by_logit - (weights * by_logit).sum(-1, keepdim=True))
    by_hidden = torch.ops.aten.gelu_backward(by_logit @ widen(second), hidden).to(first.dtype)
    torch.matmul(by_hidden, first, out=by_x)
    if base is not None:
        by_x += base
    if len(by_first):
        torch.mm(by_hidden.flatten(0, 1).T, x.flatten(0, 1), out=by_first)
        by_tail[:-1], by_tail[-1] = by_logit.flatten(0, 1).T @ F.gelu(hidden).flatten(0, 1), by_logit.sum((0, 1))


def route_sum(states: list[Tensor], weights: Tensor, base: Tensor | None, out: Tensor) -> None:
    total = _weighted_sum(states, weights)
    out.copy_(total if base is None else total.add_(base))


def route_gather(grads: list[Tensor], weights: Tensor, scales: Tensor, rate: int, out: Tensor) -> None:
    scaled = [grad * scale for grad, scale in zip(grads, scales, strict=True)]
    rows = out.shape[2]
    for result, source_weights in zip(out, weights.unbind(3), strict=True):
        # Moved back to its chunk, which may lack readers at the end of the sequence.
        by_position = F.pad(_weighted_sum(scaled, source_weights), (0, 0, 0, rate - 1))[:, rate - 1 :]
        result.copy_(by_position[:, : rows * rate].unflatten(1, (rows, rate)).sum(2))


def route_moments(sources: list[Tensor], eps: float, out: Tensor) -> None:
    for source, moments in zip(sources, out, strict=True):
        # The fused norm finds both in one pass, several times faster than var_mean.
        torch.stack(torch.native_layer_norm(widen(source), source.shape[-1:], None, None, eps)[1:], out=moments)
