"""What a rank needs of its machine before it joins a job."""

import ctypes
import math
import os
import resource
import socket
import warnings
from typing import NamedTuple

import torch

from ...errors import InputError
from ...settings import require

#: The first rank has two to the job's store for each rank, and every rank one for each in up to five gloo groups.
SOCKETS_A_RANK, OTHER_FILES = 7, 64
#: This release is built for both CUDA 12.6 and 12.9. From 2.15 on, PyTorch has no build for CUDA 12.
TORCH_FOR_CUDA_12 = "2.13.0"
#: The number of that attribute in the driver's API.
COMPUTE_CAPABILITY_MAJOR = 75


class Driver(NamedTuple):
    #: The newest CUDA that it runs, such as 12080 for 12.8.
    version: int
    #: The major compute capability of its first GPU.
    generation: int


def _driver() -> Driver | None:
    """Return what NVIDIA's driver says, if this process may use one of its GPUs."""
    count, version, generation = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver.cuDeviceGetAttribute(ctypes.byref(generation), COMPUTE_CAPABILITY_MAJOR, 0)
    return Driver(version.value, generation.value)


def _remedy(driver: Driver) -> str:
    """Say how to get a PyTorch that works with this driver."""
    if driver.version // 1000 >= int(str(torch.version.cuda).partition(".")[0]):
        return "See what nvidia-smi says"
    if driver.version // 1000 != 12:
        return "Update the driver"
    build = "cu129" if driver.generation >= 10 else "cu126"  # CUDA 12.6 has no kernels for B200 or RTX 50
    return f"Install torch=={TORCH_FOR_CUDA_12}+{build}, as pytorch.org explains"


def usable_gpus() -> int:
    """Refuses a machine whose GPUs PyTorch cannot use, or its CPUs would take the run in silence."""
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    visible, host = os.environ.get("CUDA_VISIBLE_DEVICES"), socket.gethostname()
    if visible in ("", "-1"):
        return 0
    if torch.version.cuda and (driver := _driver()):  # a build for CPUs alone was chosen on purpose
        release = torch.__version__.partition("+")[0]
        raise InputError(
            f"{host} has GPUs that PyTorch {release} cannot use: it is built for CUDA {torch.version.cuda}, and the "
            f"driver runs CUDA {driver.version // 1000}.{driver.version % 1000 // 10}. {_remedy(driver)}; or, to use "
            "the CPU, set CUDA_VISIBLE_DEVICES to nothing"
        )
    given = os.environ.get("SLURM_GPUS_ON_NODE") and visible
    require(not given, f"Slurm gave this job GPUs, but PyTorch {torch.__version__} can use none on {host}")
    return 0


def allow_sockets(world: int) -> None:
    """The usual soft limit of 1,024 open files is too low for some hundred ranks."""
    needed = SOCKETS_A_RANK * world + OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = math.inf if hard == resource.RLIM_INFINITY else hard
    require(
        most >= needed,
        f"{world} ranks need {needed} open files, and {socket.gethostname()} allows {hard}: raise ulimit -Hn",
    )
    if 0 <= soft < (wanted := int(min(soft + needed, most))):  # what was allowed before is left for the shards
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def keep_compiler_caches_local() -> None:
    """Triton's own choice is the home folder, where ranks on several nodes trip over each other's files.

    Inductor's cache is in the node's temporary folder.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    if not os.environ.keys() & {"TRITON_CACHE_DIR", "TRITON_HOME"}:
        os.environ["TRITON_CACHE_DIR"] = os.path.join(cache_dir(), "triton")


def use_expandable_segments(device: torch.device) -> None:
    """Let PyTorch's allocator grow its segments, unless the user has configured it or the driver cannot do that.

    With segments of fixed size, fragmentation makes the reserved memory up to a quarter more than the allocated.
    """
    if os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        return
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # PyTorch 2.16 crashes without it, and some containers leave it out
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        torch.empty(2**26, dtype=torch.uint8, device=device)  # large enough to need a new segment
    except (OSError, RuntimeError):  # a virtual GPU may have no virtual memory management
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
