"""The arithmetic of the routes, on lists of tensors that are never stacked or spread.

Sources are [B, T // rate, D], and position t reads row (t + 1) // rate - 1, or zeros where that is -1.
These operations have no gradients of their own: `autograd.py` joins them into a graph.
Each makes its results here, and a back end of the same function name fills them.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..backend import is_torch_only, operator, uses_triton, wide_dtype
from . import by_cpp, by_torch


@cache
def _by_triton() -> ModuleType:
    return import_module(".by_triton", __package__)


def route_backend(device: torch.device, dtype: torch.dtype) -> ModuleType:
    if dtype != torch.float64 and uses_triton(device):
        return _by_triton()
    has_cpp = device.type == "cpu" and dtype in by_cpp.TYPES and not is_torch_only() and by_cpp.library()
    return by_cpp if has_cpp else by_torch


def _dense(value: Any) -> Any:
    if type(value) is list:
        return [each.contiguous() for each in value]
    return value.contiguous() if hasattr(value, "contiguous") else value


def _fill(name: str, like: Tensor, *arguments: Any) -> None:
    getattr(route_backend(like.device, like.dtype), name)(*map(_dense, arguments))


def _route_results(x: Tensor, sources: list[Tensor], moments: Any, rate: int, first: Any, *_: Any) -> Any:
    shape, wide = x.shape[:2], wide_dtype(x)
    hidden = x.new_empty(*shape, 0 if first is None else len(sources), dtype=wide)
    return x.new_empty(x.shape), hidden, x.new_empty(*shape, len(sources), dtype=wide)


@operator(_route_results)
def route(
    x: Tensor,
    sources: list[Tensor],
    moments: Tensor | None,
    rate: int,
    first: Tensor | None,
    second: Tensor | None,
    static: Tensor | None,
    softmax: bool,
    scale: Tensor | None,
    shift: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The mix sum_j weights_j * sources_j, or with a scale and a shift [D], x + scale * that + shift.

    Also the router's hidden layer before its GELU, and the weights, both [B, T, n]. Without a router there is one
    source, of weight 1. With `moments` the sources are normalised.
    """
    out, hidden, weights = _route_results(x, sources, moments, rate, first)
    if first is None:
        weights.fill_(1)
    _fill("route", x, x, sources, moments, rate, first, second, static, softmax, scale, shift, out, hidden, weights)
    return out, hidden, weights


def _route_grads(grad: Tensor, base: Any, x: Any, sources: list[Tensor], *rest: Any) -> Any:
    first, _, _, scale, trained = rest[-5:]
    count, width = len(sources) * trained, grad.shape[2]
    by_channel = grad.new_empty(0 if scale is None else 2, width, dtype=wide_dtype(grad))
    by_x = grad.new_empty(0 if first is None else grad.shape)
    return by_x, grad.new_empty(count, width), grad.new_empty(count + 1, count), by_channel


@operator(_route_grads)
def route_backward(
    grad: Tensor,
    base: Tensor | None,
    x: Tensor | None,
    sources: list[Tensor],
    moments: Tensor | None,
    rate: int,
    hidden: Tensor,
    weights: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    softmax: bool,
    scale: Tensor | None,
    trained: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `route` for all but its sources. Those that do not apply are empty.

    They are: `base` + what reaches x through the router; if the router is `trained`, that of `first`, and those of
    `second` and `static` as [n + 1, n]; and those of the scale and the shift as [2, D].
    """
    inputs = grad, base, x, sources, moments, rate, hidden, weights, first, second, softmax, scale
    results = _route_grads(*inputs, trained)
    _fill("route_backward", grad, *inputs, *results)
    return results


def _summed(states: list[Tensor], *_: Any) -> Tensor:
    return states[0].new_empty(states[0].shape)


@operator(_summed)
def route_sum(states: list[Tensor], weights: Tensor, base: Tensor | None) -> Tensor:
    """base + sum_j weights_j * states_j, with weights [B, T, n]."""
    out = _summed(states)
    _fill("route_sum", out, states, weights, base, out)
    return out


def _gathered(grads: list[Tensor], weights: Tensor, scales: Tensor, rate: int) -> Tensor:
    batch, length, width = grads[0].shape
    return grads[0].new_empty(weights.shape[3], batch, length // rate, width)


@operator(_gathered)
def route_gather(grads: list[Tensor], weights: Tensor, scales: Tensor, rate: int) -> Tensor:
    """Every source's gradient from all of its R readers, each written once: [n, B, T // rate, D].

    Source j gets sum_i weights_ij * scales_i * grads_i over the positions that read each row.
    Weights are [B, T, R, n], and scales [R, D].
    """
    out = _gathered(grads, weights, scales, rate)
    _fill("route_gather", out, grads, weights, scales, rate, out)
    return out


def _moments(sources: list[Tensor], eps: float) -> Tensor:
    return sources[0].new_empty(len(sources), 2, *sources[0].shape[:2], 1, dtype=wide_dtype(sources[0]))


@operator(_moments)
def route_moments(sources: list[Tensor], eps: float) -> Tensor:
    """The mean and the inverse deviation of every row: [n, 2, B, rows, 1]."""
    out = _moments(sources, eps)
    _fill("route_moments", sources[0], sources, eps, out)
    return out
