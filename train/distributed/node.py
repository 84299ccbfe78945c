"""What a rank needs of its machine before it joins a job."""

import ctypes
import math
import os
import resource
import socket
import warnings

import torch

from ...errors import InputError
from ...settings import require

#: The first rank has two to the job's store for each rank, and every rank one for each in up to five gloo groups.
SOCKETS_A_RANK, OTHER_FILES = 7, 64


def _driver_version() -> int | None:
    """The newest CUDA that NVIDIA's driver runs, such as 12080, if this process may use one of its GPUs."""
    count, version = ctypes.c_int(), ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return None if failed or not count.value or driver.cuDriverGetVersion(ctypes.byref(version)) else version.value


def usable_gpus() -> int:
    """Refuses a machine whose GPUs PyTorch cannot use, or its CPUs would take the run in silence."""
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    visible, host = os.environ.get("CUDA_VISIBLE_DEVICES"), socket.gethostname()
    if visible in ("", "-1"):
        return 0
    if torch.version.cuda and (driver := _driver_version()):  # a build for CPUs alone was chosen on purpose
        major, release = driver // 1000, torch.__version__.partition("+")[0]
        remedy = "See what nvidia-smi says"
        if major < int(torch.version.cuda.partition(".")[0]):
            remedy = f"Install torch=={release}+cu126, as pytorch.org explains" if major == 12 else "Update the driver"
        raise InputError(
            f"{host} has GPUs that PyTorch {release} cannot use: it is built for CUDA {torch.version.cuda}, and the "
            f"driver runs CUDA {major}.{driver % 1000 // 10}. {remedy}; or, to use the CPU, set CUDA_VISIBLE_DEVICES "
            "to nothing"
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
