"""Prints each kernel's error in Triton's interpreter, which has to be chosen before anything is imported."""

import json
import os
from collections import Counter
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "1"

import torch
from triton.runtime.interpreter import InterpretedFunction

from ncp.kernels.check import Sizes, cases, largest_error
from ncp.kernels.routes import by_triton

launches, launch = Counter(), InterpretedFunction.run


def counted(kernel, *args, **options):
    launches[kernel.fn.__name__] += 1
    return launch(kernel, *args, **options)


def errors(name, sizes, dtype):
    found = {case.name: largest_error(case, torch.device("cpu"), dtype) for case in cases(sizes)}
    return {"sizes": name, "dtype": str(dtype).removeprefix("torch."), "errors": found}


InterpretedFunction.run = counted
results = [errors("awkward", Sizes(length=7), torch.float32)]
# Rows of several tiles, several partial sums, and more sources than one group holds.
by_triton.WARP_TILE = 16
for settings in by_triton.WEIGH, by_triton.WEIGH_BACKWARD:
    settings.update(BLOCK=16, SPAN=4)
for settings in by_triton.DOTS, by_triton.SCALED_DOTS:
    settings.update(BLOCK=16, SPAN=4, ROWS=2)
by_triton.GATHER.update(BLOCK=16, ROWS=2)
results.append(errors("tiled", replace(Sizes(), batch=1, length=5, width=20, chunk=4, layers=4), torch.float16))
print(json.dumps({"results": results, "launches": launches}))
