"""Parameters that say how they start, which optimiser trains them and whether they decay.

Any rows of any parameter follow from the seed and its name alone, so each rank can draw its own shard.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..settings import require

#: Rows drawn from one generator. A rank draws only the groups that its shard touches.
ROW_GROUP = 64
CUT_SIGMAS = 3


class Rows(NamedTuple):
    """Rows `start` to `stop` of the parameter with this name and whole shape."""

    seed: int
    name: str
    shape: Sequence[int]
    start: int
    stop: int

    def full(self, value: float) -> Tensor:
        return torch.full((self.stop - self.start, *self.shape[1:]), float(value))

    def normal(self, std: float = 1.0) -> Tensor:
        """From a normal distribution that is cut at three deviations."""
        mass, first = math.erf(CUT_SIGMAS / math.sqrt(2)), self.start // ROW_GROUP
        groups = []
        for group in range(first, max(math.ceil(self.stop / ROW_GROUP), first + 1)):
            generator = np.random.default_rng([self.seed, group, *self.name.encode()])
            rows = min(ROW_GROUP, max(self.shape[0] - group * ROW_GROUP, 0))
            uniform = torch.from_numpy(generator.random((rows, *self.shape[1:]), dtype=np.float32))
            groups.append(uniform.mul_(2 * mass).sub_(mass).erfinv_().mul_(math.sqrt(2)))
        return torch.cat(groups)[self.start - first * ROW_GROUP : self.stop - first * ROW_GROUP] * std


#: Gives first values.
Init = Callable[[Rows], Tensor]


def constant(value: float) -> Init:
    return partial(Rows.full, value=value)


def normal(std: float) -> Init:
    return partial(Rows.normal, std=std)


class Declaration(NamedTuple):
    init: Init
    #: Whether Muon trains it, under `optim.name=muon`. AdamW trains the others.
    muon: bool
    decay: bool


def declare(tensor: Tensor, init: Init, muon: bool = False, decay: bool = True) -> None:
    """For a parameter that one of PyTorch's own layers has made."""
    require(tensor.ndim > 0, "a parameter needs at least one dimension to be sharded: give a scalar the shape (1,)")
    require(tensor.ndim == 2 or not muon, f"Muon trains matrices, not a parameter of shape {list(tensor.shape)}")
    tensor.__dict__["declaration"] = Declaration(init, muon, decay)


def parameter(*shape: int, init: Init, muon: bool = False, decay: bool = True) -> nn.Parameter:
    declare(made := nn.Parameter(torch.empty(shape)), init, muon, decay)
    return made


def linear(inputs: int, outputs: int, init: Init, bias: bool = False, muon: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    declare(layer.weight, init, muon)
    if bias:
        declare(layer.bias, constant(0))
    return layer


def rms_norm(width: int, eps: float) -> nn.RMSNorm:
    layer = nn.RMSNorm(width, eps)
    declare(layer.weight, constant(1))
    return layer


def layer_norm(width: int, eps: float) -> nn.LayerNorm:
    layer = nn.LayerNorm(width, eps)
    declare(layer.weight, constant(1))
    declare(layer.bias, constant(0))
    return layer


def declarations(model: nn.Module) -> dict[str, Declaration]:
    """By name. The first call moves them to their modules, since sharding and `to_empty` replace the parameters."""
    found = {}
    for path, module in model.named_modules():
        kept = module.__dict__.setdefault("_declarations", {})
        for name, tensor in module._parameters.items():
            if tensor is not None:
                whole_name = f"{path}.{name}".lstrip(".")
                found[whole_name] = kept[name] = tensor.__dict__.pop("declaration", None) or kept.get(name)
                require(
                    kept[name],
                    f"{whole_name} does not say how it starts. Make it with parameter, linear, rms_norm or layer_norm "
                    "from ncp.model.parameters, or pass it to declare",
                )
        held = {name: each for name, each in vars(module).items() if isinstance(each, Tensor) and each.is_meta}
        for name, tensor in (module._buffers | held).items():
            require(
                tensor is None,
                f"{path}.{name} is a buffer or a bare tensor, which is neither filled nor saved: compute it in forward",
            )
    return found


class InitialWeights:
    """The first values that a model's modules have declared."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self.declared, self.seed = declarations(model), seed

    def rows(self, name: str, shape: Sequence[int], start: int, stop: int) -> Tensor:
        return self.declared[name].init(Rows(self.seed, name, shape, start, stop))
