"""What each rank leaves behind when its job hangs."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...redaction import safe_text
from .logs import stamped


def log_error(text: str, rank: int) -> None:
    """Write to standard error in one call, without Python's buffer, whose lock a hung thread may hold."""
    with suppress(OSError):
        os.write(2, f"{stamped(safe_text(text), rank)}\n".encode(errors="replace"))


def stack_of(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    lines = traceback.format_stack(frame) if frame else []
    return f"Stack of thread {thread.name} (most recent call last):\n{''.join(lines)}".rstrip()


def write_post_mortem(folder: Path, rank: int) -> None:
    """Write the stacks of all threads and, on a GPU, NCCL's flight recorder, which lists the latest collectives."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        stacks = "\n\n".join(map(stack_of, threading.enumerate()))
        (folder / f"stacks-{rank}.txt").write_text(stacks + "\n", encoding="utf-8")
        if torch.cuda.is_initialized() and dist.is_initialized():
            (folder / f"nccl-{rank}").write_bytes(_flight_recorder())


def _flight_recorder() -> bytes:
    """Return the pickle that `torchfrtrace` reads. PyTorch 2.16's new NCCL back end has a recorder of its own."""
    c10d: Any = torch._C._distributed_c10d
    backend = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cuda")).name()
    return c10d._dump_nccl_trace() if backend == "nccl" else c10d._dump_fr_trace(backend=backend)
