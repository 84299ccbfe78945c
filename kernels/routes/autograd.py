"""The fused routes, with the backward pass turned around.

Left to autograd, every reader would write a gradient for every source, and these would be added up
pair by pair. Here a reader computes no source gradients. A source hands each of its readers a few
*edges*: tensors without memory, whose only use is that gradients flow back along them. The reader
sends its own output gradient and its weights down the edges, uncopied, and the source gathers them
all in one pass. Autograd keeps the order right, and there is no hidden state.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend import wide_dtype, widen
from . import ops
from .definition import Routing


class History:
    """`StackedHistory`, fused. The states that it returns stand in for those given, and so join their gathers."""

    def __init__(self, readers: int) -> None:
        self.readers = readers
        self.states: list[Tensor] = []
        #: For each state, two edges for each later reader, from the last reader backwards.
        self.edges: list[list[Tensor]] = []

    def start(self, state: Tensor) -> Tensor:
        state, *edges = _Start.apply(state, self.readers)
        self.states.append(state.detach())
        self.edges.append(edges)
        return state

    def mix(self, routing: Routing) -> tuple[Tensor, Tensor]:
        later = self.readers - len(self.states)
        own = [edge for each in self.edges for edge in each[2 * later : 2 * later + 2]]
        mixed, state, *edges = _Mix.apply(*routing, tuple(self.states), later, *own)
        self.states.append(state.detach())
        self.edges.append(edges)
        return mixed, state


class Sources:
    """`StackedSources`, fused. Of the norm, only each row's mean and inverse deviation are stored."""

    def __init__(
        self, states: Sequence[Tensor], readers: int, length: int, rate: int = 1, eps: float | None = None
    ) -> None:
        self.rate = rate
        self.states = tuple(state.detach() for state in states)
        self.moments = None if eps is None else ops.route_moments(list(self.states), eps)
        self.edges = _Gather.apply(readers, length, rate, self.moments, *states)

    def read(self, reader: int, routing: Routing | Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """Each reader number may be used once."""
        router = (routing, None, None, None, False) if isinstance(routing, Tensor) else routing
        edges = self.edges[3 * reader : 3 * reader + 3]
        return _Read.apply(*router, widen(scale), widen(shift), self.states, self.moments, self.rate, *edges)


def _edges(like: Tensor, readers: int, state_shape: Sequence[int], *shapes: Sequence[int]) -> list[Tensor]:
    """For each reader, an edge for its output gradient, then one of each of the other shapes."""
    value, wide_value = like.new_empty(()), like.new_empty((), dtype=wide_dtype(like))
    kinds = [(value, state_shape), *((wide_value, shape) for shape in shapes)]
    by_kind = [each.expand(readers, *shape).unbind() for each, shape in kinds]
    return [edge for of_reader in zip(*by_kind, strict=True) for edge in of_reader]


def _arrived(edges: Sequence[Tensor | None], kinds: int) -> list[list[Tensor]]:
    """What came down the edges, by kind. A reader that the loss does not depend on sends nothing."""
    return [[value for value in edges[kind::kinds] if value is not None] for kind in range(kinds)]


def _state_grad(direct: Tensor | None, edges: Sequence[Tensor | None]) -> Tensor | None:
    grads, weights = _arrived(edges, 2)
    return ops.route_sum(grads, torch.stack(weights, -1), direct) if grads else direct


def _router_grads(by_first: Tensor, by_tail: Tensor, biased: bool) -> tuple[Tensor | None, ...]:
    """Of a `Routing`'s parameters."""
    if not len(by_first):
        return None, None, None
    return by_first, by_tail[:-1], by_tail[-1] if biased else None


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Tensor, readers: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return state.view_as(state), *_edges(state, readers, state.shape, state.shape[:2])

    @staticmethod
    def backward(ctx: Any, direct: Tensor | None, *edges: Tensor | None) -> tuple[Tensor | None, None]:
        return _state_grad(direct, edges), None


class _Mix(torch.autograd.Function):
    """It is a reader of the earlier states, and the source of its input for itself and for later readers."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        first: Tensor,
        second: Tensor,
        static: Tensor | None,
        softmax: bool,
        earlier: tuple[Tensor, ...],
        later: int,
        *_: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.softmax, ctx.biased, ctx.count = softmax, static is not None, len(earlier)
        mixed, hidden, weights = ops.route(x, [*earlier, x], None, 1, first, second, static, softmax, None, None)
        ctx.save_for_backward(hidden, weights, first, second, *earlier, x)
        return mixed, x.view_as(x), *_edges(x, later, x.shape, x.shape[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, direct: Tensor | None, *edges: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return _state_grad(direct, edges), *(None,) * (6 + 2 * ctx.count)
        hidden, weights, first, second, *states = ctx.saved_tensors
        trained = any(ctx.needs_input_grad[1:4])
        by_x, by_first, by_tail, _ = ops.route_backward(
            grad, direct, states[-1], states, None, 1, hidden, weights, first, second, ctx.softmax, None, trained
        )
        sent = [each for column in weights.unbind(-1) for each in (grad, column)]
        by_x = _state_grad(by_x, [*edges, *sent[-2:]]) if ctx.needs_input_grad[0] else None
        return by_x, *_router_grads(by_first, by_tail, ctx.biased), None, None, None, *sent[:-2]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, readers: int, length: int, rate: int, moments: Tensor | None, *states: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.rate, ctx.count = rate, len(states)
        ctx.save_for_backward(moments, *states)
        batch, _, width = states[0].shape
        return tuple(_edges(states[0], readers, (batch, length, width), (batch, length, len(states)), (width,)))

    @staticmethod
    def backward(ctx: Any, *edges: Tensor | None) -> tuple[Tensor | None, ...]:
        grads, weights, scales = _arrived(edges, 3)
        results: list[Tensor | None] = [None] * ctx.count
        if grads:
            moments, *states = ctx.saved_tensors
            wanted = [j for j in range(ctx.count) if ctx.needs_input_grad[4 + j]]
            all_weights = torch.stack(weights, 2)
            if len(wanted) < ctx.count:
                all_weights = torch.stack([all_weights[..., j] for j in wanted], -1)
            gathered = ops.route_gather(grads, all_weights, torch.stack(scales), ctx.rate)
            for j, grad in zip(wanted, gathered.unbind(), strict=True):
                results[j] = grad if moments is None else _through_norm(grad, states[j], *moments[j])
        return None, None, None, None, *results


def _through_norm(grad: Tensor, state: Tensor, mean: Tensor, rstd: Tensor) -> Tensor:
    backward = torch.ops.aten.native_layer_norm_backward.default
    gain = mean.new_ones(state.shape[-1]) if grad.is_cpu else None  # whose type tells a CPU that of the moments
    return backward(grad, state, state.shape[-1:], mean, rstd, gain, None, [True, False, False])[0]


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        first: Tensor | None,
        second: Tensor | None,
        static: Tensor | None,
        softmax: bool,
        scale: Tensor,
        shift: Tensor,
        states: tuple[Tensor, ...],
        moments: Tensor | None,
        rate: int,
        *_: Tensor,
    ) -> Tensor:
        ctx.softmax, ctx.biased, ctx.rate = softmax, static is not None, rate
        out, hidden, weights = ops.route(x, list(states), moments, rate, first, second, static, softmax, scale, shift)
        ctx.save_for_backward(None if first is None else x, moments, hidden, weights, first, second, scale, *states)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, moments, hidden, weights, first, second, scale, *states = ctx.saved_tensors
        own: tuple[Tensor | None, ...] = (grad, *(None,) * 6)
        trained = any(ctx.needs_input_grad[1:4])
        if first is not None or any(ctx.needs_input_grad[5:7]):
            by_x, by_first, by_tail, by_channel = ops.route_backward(
                grad, grad, x, states, moments, ctx.rate, hidden, weights, first, second, ctx.softmax, scale, trained
            )
            by_router = _router_grads(by_first, by_tail, ctx.biased)
            own = (grad if first is None else by_x, *by_router, None, *by_channel.unbind())
        return *own, None, None, None, grad, weights, scale
