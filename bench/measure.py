"""Measuring time and memory on whatever device there is, and showing the figures."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor

from ncp.train.distributed.hardware import synchronise

Work = Callable[[], object]


def this_device() -> tuple[torch.device, torch.dtype]:
    if torch.cuda.is_available():
        return torch.device("cuda"), torch.bfloat16
    return torch.device("cpu"), torch.float32


def device_name(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return f"{name}, PyTorch {torch.__version__}"


def gpu_gib() -> float:
    return torch.cuda.get_device_properties().total_memory / 2**30


def seconds(rivals: dict[str, Work], device: torch.device, rounds: int, repeats: int = 1) -> dict[str, float]:
    """Median times. Rivals take turns, so that a busy machine slows them all; the first round only warms up."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, work in rivals.items():
            synchronise(device)
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            synchronise(device)
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that the allocator holds during the work, beyond what it held before."""
    gc.collect()  # or earlier garbage would be freed meanwhile, and count against the peak
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = profile.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate(change for _, change in changes))


def saved_bytes(forward: Work, parameters: Iterable[Tensor]) -> int:
    """The distinct storages, other than weights, that autograd keeps for the backward pass."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[storage._cdata] = storage  # held, so that no address is used twice
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    weights = {each.untyped_storage()._cdata for each in parameters}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in weights)


def show(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*columns, title=title, title_justify="left")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=150).print(table)
