"""What the routes compute, written the obvious way."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import widen


class Routing(NamedTuple):
    """A router and its input [B, T, D]. The fused routes work the weights out themselves."""

    x: Tensor
    first: Tensor  # [sources, D]
    second: Tensor  # [sources, sources]
    static: Tensor | None  # [sources]
    softmax: bool

    def weights(self) -> Tensor:
        """One for each source at each position, [B, T, sources], in float32."""
        return self.weights_from(widen(F.linear(self.x, self.first)))

    def weights_from(self, hidden: Tensor) -> Tensor:
        logits = F.linear(F.gelu(hidden), widen(self.second), None if self.static is None else widen(self.static))
        return logits.softmax(-1) if self.softmax else logits


def spread(values: Tensor, rate: int, length: int) -> Tensor:
    """[B, T // rate, X] -> [B, T, X]. A chunk's last position is the first to see that chunk."""
    if rate == 1:
        return values
    rows = torch.arange(1, length + 1, device=values.device) // rate
    return F.pad(values, (0, 0, 1, 0)).index_select(1, rows)


def _mixed(stacked: Tensor, routing: Routing) -> Tensor:
    return (routing.weights().to(stacked.dtype).unsqueeze(-1) * stacked).sum(-2)


class StackedHistory:
    """A stack's input and its layers' raw outputs, mixed once after each of `readers` layers."""

    def __init__(self, readers: int) -> None:
        self.states: list[Tensor] = []

    def start(self, state: Tensor) -> Tensor:
        """Takes the stack's input. Use the result in its place."""
        self.states.append(state)
        return state

    def mix(self, routing: Routing) -> tuple[Tensor, Tensor]:
        """Takes the router's input as the newest state. Returns the mix, and a state to use in that input's place."""
        self.states.append(routing.x)
        return _mixed(torch.stack(self.states, -2), routing), routing.x


class StackedSources:
    """States [B, length // rate, D] of another stack, normalised if `eps` is given, for `readers` readers."""

    def __init__(
        self, states: Sequence[Tensor], readers: int, length: int, rate: int = 1, eps: float | None = None
    ) -> None:
        stacked = torch.stack([spread(state, rate, length) for state in states], -2)
        self.stacked = stacked if eps is None else F.layer_norm(stacked, stacked.shape[-1:], eps=eps)

    def read(self, reader: int, routing: Routing | Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """x + scale * sum_j weights_j * states_j + shift. A single state needs no router, and takes x alone."""
        if isinstance(routing, Tensor):
            x, mixed = routing, self.stacked[:, :, 0]
        else:
            x, mixed = routing.x, _mixed(self.stacked, routing)
        return x + scale.to(x.dtype) * mixed + shift.to(x.dtype)
