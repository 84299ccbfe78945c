"""Triton code for `pool.py`: one program a chunk, with the whole width in registers."""

import triton
import triton.language as tl
from torch import Tensor


def whole_row(width: int) -> dict[str, int]:
    """Launch settings for a program that holds one row, about 16 values a thread."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@triton.jit
def row_moments(values, inside, eps, WIDTH: tl.constexpr):
    mean = tl.sum(values, axis=0) / WIDTH
    centred = tl.where(inside, values - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(centred * centred, axis=0) / WIDTH + eps)


@triton.jit(do_not_specialize=["length", "count"])
def pool_forward(
    states, normed, rstds, length, count, eps, CHUNK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    first = row // count * length + row % count * CHUNK
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros([BLOCK], tl.float32)
    for i in tl.static_range(CHUNK):
        total += tl.load(states + (first + i) * WIDTH + columns, inside, 0.0).to(tl.float32)
    pooled = total / CHUNK
    mean, rstd = row_moments(pooled, inside, eps, WIDTH)
    tl.store(normed + row * WIDTH + columns, (pooled - mean) * rstd, inside)
    tl.store(rstds + row, rstd)


@triton.jit(do_not_specialize=["length", "count"])
def pool_backward(
    grads, normeds, rstds, out, length, count, CHUNK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    first = row // count * length + row % count * CHUNK
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    grad = tl.load(grads + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    normed = tl.load(normeds + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    along = (tl.sum(grad, axis=0) + normed * tl.sum(grad * normed, axis=0)) / WIDTH
    share = (grad - along) * (tl.load(rstds + row) / CHUNK)
    for i in tl.static_range(CHUNK):
        tl.store(out + (first + i) * WIDTH + columns, share, inside)


def forward(states: Tensor, normed: Tensor, rstd: Tensor, chunk: int, eps: float) -> None:
    batch, count, width = normed.shape
    pool_forward[(batch * count,)](states, normed, rstd, states.shape[1], count, eps, chunk, **whole_row(width))


def backward(grad: Tensor, normed: Tensor, rstd: Tensor, out: Tensor, chunk: int) -> None:
    batch, count, width = normed.shape
    pool_backward[(batch * count,)](grad, normed, rstd, out, out.shape[1], count, chunk, **whole_row(width))
