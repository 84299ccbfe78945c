"""Which implementation of a fused operation runs: Triton on a GPU, C++ on a CPU, or PyTorch's own operations."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

_TRITON_INSTALLED = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_torch_only = False


@contextmanager
def using_kernels(choice: str) -> Iterator[None]:
    """`auto` takes the fastest there are. `torch` takes none but PyTorch's, in every thread."""
    global _torch_only
    before, _torch_only = _torch_only, choice == "torch"
    try:
        yield
    finally:
        _torch_only = before


def is_torch_only() -> bool:
    return _torch_only


def uses_triton(device: torch.device) -> bool:
    return _TRITON_INSTALLED and not _torch_only and (device.type == "cuda" or _INTERPRETED)


def operator(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function opaque to the compiler, and runs it on the GPU of its first argument.

    `fake` gives its results without their values. `custom_op` would do, at several times the cost of a call.
    """

    def register(function: Callable[..., Any]) -> Any:
        @wraps(function)
        def on_its_gpu(first: Any, *rest: Any) -> Any:
            # Triton launches on the current device, wherever the tensors are.
            with torch.cuda.device((first if isinstance(first, Tensor) else first[0]).device.index):
                return function(first, *rest)

        name = function.__name__.lstrip("_")
        torch.library.define(f"ncp::{name}", torch.library.infer_schema(function, mutates_args=mutates))
        torch.library.impl(f"ncp::{name}", "default", function)
        torch.library.impl(f"ncp::{name}", "cuda", on_its_gpu)
        torch.library.register_fake(f"ncp::{name}", fake)
        return getattr(torch.ops.ncp, name).default

    return register


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The type that sums over this tensor are kept in."""
    return torch.promote_types(tensor.dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
