"""Runs Python on a GPU that computes nothing: `python tests/cuda/null_gpu.py ARGUMENT...`

That Python needs a CUDA build of PyTorch, which then takes its real GPU branches: Inductor, Triton and ptxas, the
choice of attention, the allocator and sync detection. It needs gcc, and Linux on x86-64.
"""

import ctypes
import fcntl
import os
import re
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
SITE = Path(sysconfig.get_path("purelib"))
#: Beside the PyTorch that it was built for. Its caches stay here too: made-up timings must never tune a real GPU.
WORK = Path(sys.prefix, "null-gpu")

#: Name, compute capability, GiB that PyTorch sees, shared memory of a block, and NCCL's channels to each other GPU.
CARDS = {
    "h100": ("NVIDIA H100 80GB HBM3", 90, 79.1, 232_448, 32),
    "a100-40": ("NVIDIA A100-SXM4-40GB", 80, 39.4, 166_912, 24),
    "rtx-4090": ("NVIDIA GeForce RTX 4090", 89, 23.5, 101_376, 4),
}
CONTEXT_GIB, CHANNEL_BYTES = 0.5, 15 << 20
LAUNCHES = "aten_launches", "triton_launches", "cublas_launches", "cudnn_launches"
OTHER_COUNTS = "copies", "syncs", "cudnn_plans", "bad_grids", "wrong_device_launches", "pinned_bytes", "nccl_bytes"
#: Calls that are looked up by name while running, so that no library lists them.
LOOKED_UP = """cuCtxGetLimit cuCtxSetLimit cuOccupancyMaxActiveClusters cuInit cuFuncSetCacheConfig cuModuleUnload
    cudnnSetStream cudnnDestroy cudnnBackendSetAttribute cudnnBackendFinalize cudnnBackendDestroyDescriptor
    nvmlDeviceGetGpuFabricInfoV nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2
    nvmlDeviceGetComputeRunningProcesses nvmlSystemGetCudaDriverVersion_v2"""


def _symbols(*arguments):
    listing = subprocess.run(["nm", "--just-symbols", *arguments], capture_output=True, text=True, check=True).stdout
    return {line.partition("@")[0] for line in listing.split()}


def _build(library):
    headers = [f"-I{SITE / 'nvidia/cu13/include'}", f"-I{SITE / 'triton/backends/nvidia/include'}"]
    subprocess.run(["gcc", "-O1", "-fPIC", "-c", HERE / "null_gpu.c", "-o", WORK / "null.o", *headers], check=True)
    callers = [SITE / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")]
    called = {
        name for name in _symbols("-D", "-u", *callers) if re.match(r"__cuda|cuda[A-Z]|cu[A-Z]|cublas|nccl", name)
    }
    stubs = ["extern long cublas_launches;"]
    for name in sorted(called.union(LOOKED_UP.split()) - _symbols("--defined-only", WORK / "null.o")):
        if not re.match(r"cuFile|cudaGetError|ncclGet(Version|.*Error)", name):
            is_matmul = re.search(r"[gG]em[mv]|LtMatmul$|dot", name)
            stubs.append(f"int {name}() {{ {'cublas_launches++; ' if is_matmul else ''}return 0; }}")
    (WORK / "stubs.c").write_text("\n".join(stubs))
    sources = WORK / "null.o", WORK / "stubs.c"
    subprocess.run(["gcc", "-fPIC", "-shared", *sources, "-o", library, f"-Wl,-soname,{library.name}"], check=True)
    for name in "libcuda.so", "libnvidia-ml.so.1":
        (WORK / name).unlink(missing_ok=True)
        (WORK / name).symlink_to(library)


def environment(card="h100", gpus=1, driver=13_020, taken_gib=0):
    """The variables that put a process on the null GPU.

    `driver` is the newest CUDA that it runs, as CUDA writes it, and `taken_gib` is what other processes hold of it.
    """
    WORK.mkdir(exist_ok=True)
    library = WORK / "libcuda.so.1"
    with (WORK / "lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not library.exists() or library.stat().st_mtime < max(p.stat().st_mtime for p in HERE.glob("null_gpu.*")):
            _build(library)
    name, capability, gib, shared, channels = CARDS[card]
    settings = {
        "NULL_GPU_NAME": name,
        "NULL_GPU_CAPABILITY": capability,
        "NULL_GPU_BYTES": int(gib * 2**30),
        "NULL_GPU_TAKEN_BYTES": int((CONTEXT_GIB + taken_gib) * 2**30),
        "NULL_GPU_PEER_BYTES": channels * CHANNEL_BYTES,
        "NULL_GPU_SHARED_BYTES": shared,
        "NULL_GPU_COUNT": gpus,
        "NULL_GPU_DRIVER": driver,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "LD_PRELOAD": library,
        "LD_LIBRARY_PATH": WORK,
        "TRITON_LIBCUDA_PATH": WORK,
        "TRITON_CACHE_DIR": WORK / "triton",
        "TORCHINDUCTOR_CACHE_DIR": WORK / "inductor",
        "PYTORCH_KERNEL_CACHE_PATH": WORK,
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
    }
    return {key: str(value) for key, value in settings.items()}


def counts():
    """What this process has asked of the device so far. Subtract an earlier result for a part of it."""
    driver = ctypes.CDLL("libcuda.so.1")
    found = {name: ctypes.c_long.in_dll(driver, name).value for name in LAUNCHES + OTHER_COUNTS}
    return Counter(found, launches=sum(found[name] for name in LAUNCHES))


def fake_group(world, node=8):
    """Makes every job of this process the first of `world` ranks, in nodes of `node`.

    The GPUs' process groups are PyTorch's real ones, on the null GPU's NCCL. Those of the hosts do nothing.
    """
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  (it registers the back end)

    real = dist.distributed_c10d
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["NULL_GPU_COUNT"] = str(min(world, node))

    def init(**options):
        real.init_process_group(**options | {"world_size": world, "device_id": None})
        # Groups are then not split from this one, and so the null GPU learns their sizes.
        dist.group.WORLD.bound_device_id = None

    dist.init_process_group = init
    dist.new_group = lambda backend, **options: real.new_group(backend="fake", **options)


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
