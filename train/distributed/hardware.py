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


GPUS = {
    "a100-40": Gpu(312, 39.4),
    "a100": Gpu(312, 79.1),
    "h100-pcie": Gpu(756, 79.1),
    "h100-nvl": Gpu(835, 93.0),
    "h100": Gpu(989, 79.1),
    "h200-nvl": Gpu(835, 139.7),
    "h200": Gpu(989, 139.7),
    "b200": Gpu(2250, 178.3),
    "l40s": Gpu(362, 44.3),
    # GeForce cards, with float32 sums.
    "rtx-5090": Gpu(209.5, 31.3),
    "rtx-5080": Gpu(112.6, 15.4),
    "rtx-5070": Gpu(61.7, 11.5),
    "rtx-4090": Gpu(165, 23.5),
    "rtx-4080": Gpu(97.5, 15.5),
    "rtx-4070": Gpu(58.3, 11.6),
    "rtx-3090": Gpu(71, 23.5),
    "rtx-3080": Gpu(59.5, 9.6),
    "rtx-3060": Gpu(25.5, 11.6),
}
#: A card with one of these words in its name is another than the one without.
_OTHER_CARDS = {"ti", "super", "laptop"}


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


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """From the data sheet for a known GPU in bf16; otherwise the best of many large matmuls here."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        name = torch.cuda.get_device_name(device).lower()
        for key, gpu in GPUS.items():
            if all(word in name for word in key.split("-")) and not _OTHER_CARDS & {*name.split()}:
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
