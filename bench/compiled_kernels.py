"""What the Triton kernels compile to at the 8.9B sizes, found without a GPU: `python bench/compiled_kernels.py`."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from measure import show
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ncp.kernels import codes_triton, cross_entropy_triton, pool_triton
from ncp.kernels.routes import by_triton

TOKENS, WIDTH, CHUNK, VOCAB, PADDED = 8192, 4096, 4, 100_278, 100_288


class Compiled(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    #: Whether the states are read with 16-byte loads, and never value by value.
    wide_loads: bool
    tensor_cores: bool


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _floats(*shape: int) -> Tensor:
    return _empty(*shape, dtype=torch.float32)


def _states(count: int, rate: int = 1) -> list[Tensor]:
    return [_empty(1, TOKENS // rate, WIDTH) for _ in range(count)]


def _route(count: int, rate: int, within: bool, normalised: bool) -> None:
    x, sources, weights = _states(1)[0], _states(count, rate), _floats(1, TOKENS, count)
    first, second = _empty(count, WIDTH), _empty(count, count)
    moments = _floats(count, 2, 1, TOKENS // rate, 1) if normalised else None
    scale: Any = None if within else _floats(WIDTH)
    by_triton.route(x, sources, moments, rate, first, second, None, True, scale, scale, x, weights, weights)
    grads = x, first, _empty(count + 1, count), _floats(2, WIDTH)
    by_triton.route_backward(x, x, x, sources, moments, rate, weights, weights, first, second, True, scale, *grads)
    if moments is not None:
        by_triton.route_moments(sources, 1e-6, moments)
    if not within:
        out = _empty(count, 1, TOKENS // rate, WIDTH)
        by_triton.route_gather(_states(16), _floats(1, TOKENS, 16, count), _floats(16, WIDTH), rate, out)


def _launches() -> Iterator[tuple[str, Callable[[], object]]]:
    for count in 2, 17:
        yield "within a stack", partial(_route, count, 1, True, False)
    yield "token states", partial(_route, 16, 1, False, True)
    yield "concept states", partial(_route, 8, CHUNK, False, True)
    yield "pooled states", partial(_route, 15, 1, False, False)
    (x, out), (pooled, grad), rstd = _states(2), _states(2, CHUNK), _floats(1, TOKENS // CHUNK, 1)
    yield "pooling", lambda: pool_triton.forward(x, pooled, rstd, CHUNK, 1e-6)
    yield "pooling", lambda: pool_triton.backward(grad, pooled, rstd, out, CHUNK)
    books, codes, distances = _empty(32, 128, 128), _empty(2048, 32, dtype=torch.int64), _floats(2048, 32)
    yield "nearest code", lambda: codes_triton.search(pooled[0], books, codes, distances)
    yield "nearest code", lambda: codes_triton.backward(distances, pooled[0], books, codes)
    rows = _empty(2048, PADDED), _empty(2048, dtype=torch.int64), _floats(2048), _floats(2048)
    yield "output loss", lambda: cross_entropy_triton.launch(*rows, VOCAB, 1e-5)


def _resources(cubin: bytes) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(path)]
        usage = dict(
            re.findall(r"(\w+):(\d+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout)
        )
    return int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])


def compile_all(capability: int) -> Iterator[Compiled]:
    """Each variant once. It goes through the real launchers, with a driver that only names the target."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # kernels are cached by device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    launched: list[Any] = []
    seen = set()
    run = JITFunction.run

    def compile_only(kernel: Any, *args: Any, **options: Any) -> None:
        launched.append(run(kernel, *args, **options | {"warmup": True}))

    with patch.object(JITFunction, "run", compile_only), patch.object(triton.runtime.driver, "_active", driver):
        for use, launch in _launches():
            launch()
            for kernel in (each for each in launched if each.hash not in seen):
                seen.add(kernel.hash)
                ptx = kernel.asm["ptx"]
                wide = re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", ptx) is not None
                # The loss reads its target's logit alone, and a router its small second matrix.
                narrow = len(re.findall(r"ld\.global\S*\.[bu]16", ptx)) > (24 if "weigh" in kernel.name else 1)
                resources = _resources(kernel.asm["cubin"])
                yield Compiled(f"{kernel.name}: {use}", *resources, wide and not narrow, "mma" in ptx)


def main() -> None:
    columns = ("kernel", "registers", "spilled bytes", "16-byte loads", "tensor cores")
    for capability in 80, 90:
        rows = [list(map(str, each)) for each in compile_all(capability)]
        show(f"sm_{capability}, bf16, Triton {triton.__version__}", columns, rows)


if __name__ == "__main__":
    main()
