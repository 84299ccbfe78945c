"""Turns a failed allocation, on a GPU or on the host, into a message. It does not import PyTorch."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import InputError

TRAINING_ADVICE = "Lower train.micro_batch_size or set train.recompute; ncp plan says what fits"
#: On a CPU, PyTorch raises a plain RuntimeError, which only its text identifies.
_CPU_FAILURE = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|Storage size calc")


def describe_out_of_memory(error: BaseException) -> str | None:
    """Return a sentence about a failed allocation, or None for any other error."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(error, torch.OutOfMemoryError):
        return str(error).partition(" Including")[0].partition(" Of the")[0]
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _CPU_FAILURE.search(str(error))):
        size = re.search(r"allocate (\d+) bytes", str(error))
        return "CPU out of memory." + (f" Tried to allocate {int(size[1]) / 2**30:,.2f} GiB." if size else "")
    return None


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if (cause := describe_out_of_memory(error)) is None:
            raise
        raise InputError(f"{cause} {advice}") from None


def require_host_memory(needed_bytes: float) -> None:
    """Refuse a model that cannot fit. Linux would grant its tensors one by one, and then kill the process."""
    available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed_bytes > available:
        raise InputError(
            f"CPU out of memory. The weights, gradients and optimiser state need at least {needed_bytes / 2**30:,.1f} "
            f"GiB, and this machine has {available / 2**30:,.1f}. Choose a smaller model; ncp plan says what fits"
        )
