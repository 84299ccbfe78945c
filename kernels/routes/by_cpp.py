"""`ops.py` on a CPU, through `routes.cpp`: each operation is one vectorised pass on PyTorch's threads."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..cpp import build

NAME = "C++"
#: The types of state that the library has, and how its functions are named for each.
TYPES = {torch.float32: "float", torch.bfloat16: "bfloat16"}


@cache
def library() -> ctypes.CDLL | None:
    return build(Path(__file__).with_name("routes.cpp"))


class Shape(ctypes.Structure):
    """The first argument of every function: a state's [B, T, D], and the number of sources."""

    _fields_ = tuple((name, ctypes.c_int) for name in ("threads", "batch", "length", "width", "count"))


@cache
def _function(name: str, dtype: torch.dtype) -> Any:
    address = ctypes.c_void_p.in_dll(library(), f"{name}_{TYPES[dtype]}").value  # type: ignore[arg-type]
    return ctypes.cast(address, ctypes.CFUNCTYPE(None))  # type: ignore[arg-type]


def _as_argument(value: Any) -> Any:
    if isinstance(value, list):
        return (ctypes.c_void_p * len(value))(*[each.data_ptr() for each in value])
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr() if value.numel() else None)
    return ctypes.c_float(value) if isinstance(value, float) else value


def _call(name: str, state: Tensor, count: int, *arguments: Any) -> None:
    _function(name, state.dtype)(Shape(torch.get_num_threads(), *state.shape, count), *map(_as_argument, arguments))


def route(x: Tensor, sources: list[Tensor], *rest: Any) -> None:
    _call("route", x, len(sources), x, sources, *rest)


def route_backward(grad: Tensor, base: Tensor | None, x: Tensor | None, sources: list[Tensor], *rest: Any) -> None:
    _call("route_backward", grad, len(sources), grad, base, x, sources, *rest)


def route_sum(states: list[Tensor], weights: Tensor, base: Tensor | None, out: Tensor) -> None:
    _call("route_sum", out, len(states), states, weights, base, out)


def route_gather(grads: list[Tensor], weights: Tensor, scales: Tensor, rate: int, out: Tensor) -> None:
    _call("route_gather", grads[0], len(out), len(grads), grads, weights, scales, rate, out)


def route_moments(sources: list[Tensor], eps: float, out: Tensor) -> None:
    _call("route_moments", sources[0], len(sources), sources, eps, out)
