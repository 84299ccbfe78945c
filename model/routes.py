"""The learned parts of the routes: which earlier states each position takes, and how much."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.backend import wide_dtype, widen
from ..kernels.routes import Routing, Sources
from .config import ModelConfig
from .parameters import Rows, constant, normal, parameter


def _all_on_the_newest(rows: Rows) -> Tensor:
    return (torch.arange(rows.start, rows.stop) == rows.shape[0] - 1).float()


class Router(nn.Module):
    """A D -> sources -> sources network with a GELU, which gives each position one weight for each source."""

    def __init__(self, width: int, sources: int, softmax: bool, biased: bool = False, decay: bool = True) -> None:
        super().__init__()
        self.softmax = softmax
        self.first = parameter(sources, width, init=normal(width**-0.5))
        self.second = parameter(sources, sources, init=constant(0))
        self.static = parameter(sources, init=_all_on_the_newest, decay=decay) if biased else None

    def forward(self, x: Tensor) -> Routing:
        return Routing(x, self.first, self.second, self.static, self.softmax)


class Affine(nn.Module):
    """The gain and bias of a LayerNorm whose normalising is done inside a kernel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = parameter(width, init=constant(1))
        self.bias = parameter(width, init=constant(0))

    def forward(self, normed: Tensor) -> Tensor:
        return torch.addcmul(self.bias, normed, self.weight)

    def scaled(self, factor: Tensor) -> tuple[Tensor, Tensor]:
        return widen(factor) * self.weight, widen(factor) * self.bias


class Reads(nn.Module):
    """Every layer's read of one family of sources: x + gate * diag * sum_j softmax(router(x))_j LN(source_j).

    The weights sum to 1, so the shared norm's gain and bias are applied once, after the sum.
    """

    def __init__(self, config: ModelConfig, readers: int, sources: int) -> None:
        super().__init__()
        width, gain = config.width, constant(0 if config.grafted else 0.02)
        self.norm = Affine(width)
        self.routers = nn.ModuleList(Router(width, sources, softmax=True) for _ in range(readers))
        self.diags = nn.ParameterList(parameter(width, init=gain) for _ in range(readers))

    def forward(self, sources: Sources, gates: Tensor | None = None) -> Callable[[int, Tensor], Tensor]:
        """Returns (layer, x) -> x after that layer's read. `gates` has one number a layer."""
        factors = stacked(self.diags) if gates is None else gates[:, None] * stacked(self.diags)
        scales, shifts = (each.unbind() for each in self.norm.scaled(factors))
        return lambda layer, x: sources.read(layer, self.routers[layer](x), scales[layer], shifts[layer])


def _unit_and_size(state: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    squares = torch.linalg.vector_norm(state, dim=-1, keepdim=True, dtype=wide_dtype(state)).square()
    size = (squares / state.shape[-1] + eps).sqrt().to(state.dtype)
    return state / size, size


def _scaled_back(state: Tensor, size: Tensor, unit: Tensor, routed: Tensor) -> Tensor:
    return torch.addcmul(state, routed - unit, size)


class Rescaling(nn.Module):
    """How a grafted model routes a state: at an RMS of 1, with the change scaled back to the state's own size.

    A trained stream's size varies a hundredfold between positions and layers, which would overwhelm a router.
    """

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps
        #: Pure functions, which training compiles.
        self.halves: list[Callable[..., Any]] = [_unit_and_size, _scaled_back]

    def forward(self, state: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The state at an RMS of 1, and what takes that back: exactly to the state, if nothing has changed it."""
        unit, size = self.halves[0](state, self.eps)
        return unit, partial(self.halves[1], state, size, unit)


def stacked(vectors: Iterable[Tensor]) -> Tensor:
    """All layers' scales and shifts are worked out together, as each operation is a launch."""
    return widen(torch.stack(list(vectors)))
