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
# The kernels were checked with fused multiply-adds. Triton 3.9 warns unless it is told, as 3.10 changes the default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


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


def _first_tensor(argument: Tensor | list[Tensor]) -> Tensor:
    return argument[0] if isinstance(argument, list) else argument


def operator(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function opaque to the compiler, and runs it on the GPU of its first argument.

    `fake` gives its results without their values. Outside the compiler, real tensors skip PyTorch's dispatcher,
    which costs the host more than the launches do.
    """

    def register(function: Callable[..., Any]) -> Any:
        def on_its_device(first: Any, *rest: Any) -> Any:
            index = _first_tensor(first).get_device()
            if index < 0 or index == torch.cuda.current_device():
                return function(first, *rest)
            with torch.cuda.device(index):  # Triton launches on the current device, wherever the tensors are
                return function(first, *rest)

        name = function.__name__.lstrip("_")
        torch.library.define(f"ncp::{name}", torch.library.infer_schema(function, mutates_args=mutates))
        torch.library.impl(f"ncp::{name}", "default", on_its_device)
        torch.library.register_fake(f"ncp::{name}", fake)
        registered = getattr(torch.ops.ncp, name).default

        @wraps(function)
        def call(first: Any, *rest: Any) -> Any:
            tensor = _first_tensor(first)
            is_real = not torch.compiler.is_compiling() and type(tensor) is Tensor and not tensor.is_meta
            return (on_its_device if is_real else registered)(first, *rest)

        return call

    return register


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The type that sums over this tensor are kept in."""
    return torch.promote_types(tensor.dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
