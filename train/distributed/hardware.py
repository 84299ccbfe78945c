"""What a device can do at best, which is the yardstick for MFU, and how to let it."""

import ctypes
import platform
import time
from functools import cache
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    #: Dense bf16, from the makers' data sheets.
    tflops: float
    #: What PyTorch sees of its memory.
    gib: float
    #: The major compute capability.
    generation: int
    #: The bus bandwidth in GB/s that collectives are assumed to reach over NVLink; None for a card on PCIe alone.
    nvlink: float | None = None


GPUS = {
    "a100-40": Gpu(312, 39.4, 8, 230),
    "a100": Gpu(312, 79.1, 8, 230),
    "h100-pcie": Gpu(756, 79.1, 9),
    "h100-nvl": Gpu(835, 93.0, 9),
    "h100": Gpu(989, 79.1, 9, 360),
    "h200-nvl": Gpu(835, 139.7, 9),
    "h200": Gpu(989, 139.7, 9, 360),
    "b200": Gpu(2250, 178.3, 10, 720),
    "l40s": Gpu(362, 44.3, 8),
    # GeForce cards, with float32 sums.
    "rtx-5090": Gpu(209.5, 31.3, 12),
    "rtx-5080": Gpu(112.6, 15.4, 12),
    "rtx-5070": Gpu(61.7, 11.5, 12),
    "rtx-4090": Gpu(165, 23.5, 8),
    "rtx-4080": Gpu(97.5, 15.5, 8),
    "rtx-4070": Gpu(58.3, 11.6, 8),
    "rtx-3090": Gpu(71, 23.5, 8),
    "rtx-3080": Gpu(59.5, 9.6, 8),
    "rtx-3060": Gpu(25.5, 11.6, 8),
}
#: A card with one of these words in its name is another than the one without.
_OTHER_CARDS = {"ti", "super", "laptop"}


def known_gpu(device: torch.device) -> Gpu | None:
    """Return the entry of `GPUS` for a CUDA device, or None if it is not listed."""
    name = torch.cuda.get_device_name(device).lower()
    matches = (gpu for key, gpu in GPUS.items() if all(word in name for word in key.split("-")))
    return None if _OTHER_CARDS & {*name.split()} else next(matches, None)


def cpu_has_bf16() -> bool:
    """Whether oneDNN has bf16 instructions to use here. Without them, bf16 matmuls can be many times slower."""
    found = torch.cpu.get_capabilities()
    return bool(found.get("avx512_bf16") or found.get("amx_bf16")) and torch.backends.mkldnn.is_available()


def describe_job(device: torch.device, world: int) -> str:
    """Training times compare only between jobs for which this is the same."""
    if device.type == "cuda":
        return f"{world} x {torch.cuda.get_device_name(device)}"
    return f"{world} x {torch.get_num_threads()} thread(s) of {torch.cpu.get_capabilities().get('cpu_name', 'a CPU')}"


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, and the next step then pays for every page again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)  # never
        libc.mallopt(mmap_threshold, 32 << 20)  # the most that it allows


def release_freed_memory() -> None:
    """Undo `keep_freed_memory`. The threshold becomes the largest that glibc would have reached by itself."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, libc = -1, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 64 << 20)
        libc.malloc_trim(0)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """From the data sheet for a known GPU in bf16; otherwise the best of many large matmuls here."""
    if device.type == "cuda" and dtype == torch.bfloat16 and (gpu := known_gpu(device)):
        return gpu.tflops * 1e12
    size = 4096 if device.type == "cuda" else 512
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    times: list[float] = []
    while len(times) < 8 or sum(times) < 0.3:  # threads take a while to wake and spread over the cores
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronise(device)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
