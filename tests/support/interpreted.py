"""Prints each kernel's error in Triton's interpreter, which has to be chosen before anything is imported."""

import json
import os
from collections import Counter
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "1"

import torch
from triton.runtime.interpreter import InterpretedFunction

from ncp.kernels.backend import using_kernels
from ncp.kernels.check import Sizes, cases, largest_error
from ncp.kernels.routes import by_triton, ops

launches, launch = Counter(), InterpretedFunction.run


def counted(kernel, *args, **options):
    launches[kernel.fn.__name__] += 1
    return launch(kernel, *args, **options)


def errors(name, sizes, dtype):
    found = {case.name: largest_error(case, torch.device("cpu"), dtype) for case in cases(sizes)}
    return {"sizes": name, "dtype": str(dtype).removeprefix("torch."), "errors": found}


def deep_error(count=34):
    """More sources and readers than one table or one tile holds, against PyTorch's operations."""
    torch.manual_seed(0)
    states, x, scales = list(torch.randn(count, 1, 3, 8)), torch.randn(1, 3, 8), torch.randn(count, 8)
    router, shares = (torch.randn(count, 8), torch.randn(count, count) / count), torch.randn(1, 3, count, count)

    def results():
        moments = ops.route_moments(states, 1e-6)
        out, *saved = ops.route(x, states, moments, 1, *router, None, True, scales[0], scales[1])
        grads = ops.route_backward(out, out, x, states, moments, 1, *saved, *router, True, scales[0], True)
        return out, *grads, ops.route_gather(states, shares, scales, 1)

    with using_kernels("torch"):
        expected = results()
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(results(), expected, strict=True))


InterpretedFunction.run = counted
deep = deep_error()
results = [errors("awkward", Sizes(length=7), torch.float32)]
# Rows of several tiles, several partial sums, and more sources than one group holds.
by_triton.WARP_TILE = 16
for settings in by_triton.WEIGH, by_triton.WEIGH_BACKWARD:
    settings.update(BLOCK=16, SPAN=4)
for settings in by_triton.DOTS, by_triton.SCALED_DOTS:
    settings.update(BLOCK=16, SPAN=4, ROWS=2)
by_triton.GATHER.update(BLOCK=16, ROWS=2)
results.append(errors("tiled", replace(Sizes(), batch=1, length=5, width=20, chunk=4, layers=4), torch.float16))
print(json.dumps({"results": results, "launches": launches, "deep": deep}))
