"""Restores the process-wide settings that training changes, so that the program that called it is unaffected."""

import os
import random
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch._dynamo

from .distributed.hardware import release_freed_memory

#: Training, or a library that it uses, sets these variables.
VARIABLES = (
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"),
    *("WANDB_ERROR_REPORTING", "HF_ALLOW_CODE_EVAL", "DISABLE_MULTIPROC"),
)


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextmanager
def preserving_caller(seeds_generators: bool) -> Iterator[None]:
    """Undo the block's changes to the process.

    The global random generators are restored only if the block seeds them. Otherwise another thread that draws from
    them meanwhile would get the same numbers twice.
    """
    with ExitStack() as stack:
        stack.callback(release_freed_memory)
        for name in VARIABLES:
            stack.callback(_restore_variable, name, os.environ.get(name))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        stack.callback(setattr, torch._dynamo.config, "recompile_limit", torch._dynamo.config.recompile_limit)
        stack.enter_context(torch.enable_grad())
        if seeds_generators:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
            stack.enter_context(torch.random.fork_rng(gpus))
        yield
