"""`ops.py` on a GPU: the launches of `triton_kernels.py`."""

import torch
from torch import Tensor

from ..pool_triton import whole_row
from . import triton_kernels as kernels

NAME = "Triton"
#: Lists of states are padded to a multiple of this, so that one compiled kernel serves all the layers of a model.
TABLE = 20
#: Values of a 16-bit type that one warp moves with one 16-byte access a thread.
WARP_TILE = 256
#: The least size of a side of `tl.dot`.
DOT = 16

# Launch settings: at or near the best of a dozen on an H100, at widths 768 and 4096. A program takes SPAN positions,
# ROWS positions and BLOCK columns at a time.
WEIGH = {"SPAN": 32, "BLOCK": 128, "num_warps": 4, "num_stages": 4}
WEIGH_BACKWARD = {"SPAN": 16, "BLOCK": 128, "num_warps": 2, "num_stages": 3}
DOTS = {"SPAN": 32, "ROWS": 32, "BLOCK": 256, "STAGES": 3, "num_warps": 16}
SCALED_DOTS = {"SPAN": 32, "ROWS": 32, "BLOCK": 64, "STAGES": 3, "num_warps": 4}
GATHER = {"ROWS": 16, "BLOCK": 256, "num_warps": 4, "num_stages": 3}


def _ceil(value: int, step: int) -> int:
    return -(-value // step)


def _power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _table(states: list[Tensor], multiple: int = TABLE) -> tuple[Tensor, ...]:
    return (*states, *states[:1] * (-len(states) % multiple))


def _lanes(count: int) -> int:
    """Room for one number a source."""
    return max(_power_of_2(count), 32)


def _fitted(settings: dict[str, int], column_bytes: int) -> dict[str, int]:
    """Loading ahead takes shared memory, of which the smaller cards have 99 KiB. Large tiles do without."""
    return settings if column_bytes <= 128 else settings | {"num_stages": 1}


def _mix(
    sources: list[Tensor],
    weights: Tensor,
    base: Tensor | None,
    out: Tensor,
    moments: Tensor | None = None,
    rate: int = 1,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> None:
    batch, length, width = out.shape
    block = min(_power_of_2(width), WARP_TILE)
    kernels.route_mix[(batch * length * _ceil(width, block),)](
        *(_table(sources), moments, weights, out if base is None else base, scale, shift, out),
        *(len(sources), batch, length, rate, int(base is not None), width, block),
        num_warps=1,
    )


def route(
    x: Tensor,
    sources: list[Tensor],
    moments: Tensor | None,
    rate: int,
    first: Tensor | None,
    second: Tensor,
    static: Tensor | None,
    softmax: bool,
    scale: Tensor | None,
    shift: Tensor | None,
    out: Tensor,
    hidden: Tensor,
    weights: Tensor,
) -> None:
    batch, length, width = x.shape
    if first is not None:
        kernels.route_weigh[(_ceil(batch * length, WEIGH["SPAN"]),)](
            *(x, first, second, second if static is None else static, hidden, weights),
            *(len(sources), batch * length, int(static is not None), int(softmax), width),
            LANES=_lanes(len(sources)),
            **_fitted(WEIGH, _lanes(len(sources)) * x.itemsize),
        )
    _mix(sources, weights, None if scale is None else x, out, moments, rate, scale, shift)


def route_backward(
    grad: Tensor,
    base: Tensor | None,
    x: Tensor,
    sources: list[Tensor],
    moments: Tensor | None,
    rate: int,
    hidden: Tensor,
    weights: Tensor,
    first: Tensor | None,
    second: Tensor,
    softmax: bool,
    scale: Tensor | None,
    by_x: Tensor,
    by_first: Tensor,
    by_tail: Tensor,
    by_channel: Tensor,
) -> None:
    batch, length, width = grad.shape
    count, positions, lanes = len(sources), batch * length, _lanes(len(sources))
    tiling = DOTS if scale is None else SCALED_DOTS
    tiles, parts = _ceil(width, tiling["BLOCK"]), _ceil(positions, tiling["SPAN"])
    dots = weights.new_empty(tiles, count, positions)
    channel_sums = None if scale is None else weights.new_empty(parts, 2, width)
    kernels.route_dots[(parts * tiles,)](
        grad, _table(sources), moments, weights, scale, dots, channel_sums, count, batch, length, rate, width, **tiling
    )
    if channel_sums is not None:
        torch.sum(channel_sums, 0, out=by_channel)
    if first is None:
        return
    parts = _ceil(positions, WEIGH_BACKWARD["SPAN"])
    by_hidden, tail_sums = grad.new_empty(positions, lanes), weights.new_empty(parts, count + 1, count)
    kernels.route_weigh_backward[(parts,)](
        *(dots, hidden, weights, first, second, grad if base is None else base, by_x, by_hidden, tail_sums),
        *(count, positions, int(base is not None), int(softmax), width, tiles),
        LANES=lanes,
        **_fitted(WEIGH_BACKWARD, lanes * grad.itemsize),
    )
    if len(by_first):
        by_first.copy_((by_hidden.T @ x.view(positions, width))[:count])  # cuBLAS is slow on an odd number of rows
        by_tail.copy_(tail_sums.sum(0))


def route_sum(states: list[Tensor], weights: Tensor, base: Tensor | None, out: Tensor) -> None:
    _mix(states, weights, base, out)


def route_gather(grads: list[Tensor], weights: Tensor, scales: Tensor, rate: int, out: Tensor) -> None:
    count, batch, rows, width = out.shape
    table = _table(grads, max(_power_of_2(len(grads)), DOT))
    grid = (_ceil(batch * rows, GATHER["ROWS"]) * _ceil(width, GATHER["BLOCK"]), _ceil(count, DOT))
    kernels.route_gather[grid](
        *(table, weights, scales, out),
        *(count, len(grads), batch, weights.shape[1], rate, width, len(table), DOT),
        **_fitted(GATHER, rate * len(table) * out.itemsize),
    )


def route_moments(sources: list[Tensor], eps: float, out: Tensor) -> None:
    batch, rows, width = sources[0].shape
    kernels.route_moments[(batch * rows, len(sources))](_table(sources), out, eps, **whole_row(width))
