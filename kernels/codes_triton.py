"""Triton code for `codes.py`. Distances to all the codes live in registers only."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 64
ROWS_A_PARTIAL_SUM = 1024


@triton.jit
def _tile(base, rows, row_inside, stride, columns, SIZE: tl.constexpr):
    inside = row_inside[:, None] & (columns < SIZE)[None, :]
    return tl.load(base + rows[:, None] * stride + columns[None, :], inside, 0.0)


@triton.jit(do_not_specialize=["count"])
def codes_search(
    concepts,
    codebooks,
    codes,
    distances,
    count,
    SEGMENTS: tl.constexpr,
    CODES: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    CODE_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    segment = tl.program_id(1)
    inside = rows < count
    concepts += segment * SIZE
    codebooks += segment * CODES * SIZE

    best_score = tl.full([ROWS], float("inf"), tl.float32)
    best = tl.zeros([ROWS], tl.int32)
    for first in range(0, CODES, CODE_BLOCK):
        candidates = first + tl.arange(0, CODE_BLOCK)
        products = tl.zeros([ROWS, CODE_BLOCK], tl.float32)
        lengths = tl.zeros([CODE_BLOCK], tl.float32)
        for start in range(0, SIZE, SIZE_BLOCK):
            columns = start + tl.arange(0, SIZE_BLOCK)
            values = _tile(concepts, rows, inside, SEGMENTS * SIZE, columns, SIZE)
            book = _tile(codebooks, candidates, candidates < CODES, SIZE, columns, SIZE)
            products = tl.dot(values, tl.trans(book), products, input_precision="ieee")
            lengths += tl.sum(book.to(tl.float32) * book.to(tl.float32), axis=1)
        scores = tl.where((candidates < CODES)[None, :], lengths[None, :] - 2 * products, float("inf"))
        score, index = tl.min(scores, axis=1, return_indices=True)
        best = tl.where(score < best_score, first + index, best)
        best_score = tl.minimum(score, best_score)

    # Taken afresh from the difference, since the ranking's form cancels when a code is close.
    distance = tl.zeros([ROWS], tl.float32)
    for start in range(0, SIZE, SIZE_BLOCK):
        columns = start + tl.arange(0, SIZE_BLOCK)
        error = _tile(codebooks, best, inside, SIZE, columns, SIZE).to(tl.float32)
        error -= _tile(concepts, rows, inside, SEGMENTS * SIZE, columns, SIZE).to(tl.float32)
        distance += tl.sum(error * error, axis=1)
    tl.store(codes + rows * SEGMENTS + segment, best, inside)
    tl.store(distances + rows * SEGMENTS + segment, distance, inside)


@triton.jit(do_not_specialize=["count"])
def codes_backward(
    grads,
    concepts,
    codebooks,
    codes,
    partial_sums,
    count,
    SPAN: tl.constexpr,
    SEGMENTS: tl.constexpr,
    CODES: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    CODE_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
):
    """A product with one-hot codes stands in for atomic adds, so the sum has a fixed order."""
    part, segment = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column_tiles: tl.constexpr = (SIZE + SIZE_BLOCK - 1) // SIZE_BLOCK
    candidates = tl.program_id(2) // column_tiles * CODE_BLOCK + tl.arange(0, CODE_BLOCK)
    columns = tl.program_id(2) % column_tiles * SIZE_BLOCK + tl.arange(0, SIZE_BLOCK)
    total = tl.zeros([CODE_BLOCK, SIZE_BLOCK], tl.float32)
    for start in range(0, SPAN, ROWS):
        rows = part * SPAN + start + tl.arange(0, ROWS)
        inside = rows < count
        chosen = tl.load(codes + rows * SEGMENTS + segment, inside, 0).to(tl.int32)
        grad = tl.load(grads + rows * SEGMENTS + segment, inside, 0.0)
        code = _tile(codebooks + segment * CODES * SIZE, chosen, inside, SIZE, columns, SIZE)
        values = _tile(concepts + segment * SIZE, rows, inside, SEGMENTS * SIZE, columns, SIZE)
        pulls = 2 * grad[:, None] * (code.to(tl.float32) - values.to(tl.float32))
        one_hot = tl.where(candidates[:, None] == chosen[None, :], 1.0, 0.0)
        total = tl.dot(one_hot.to(code.dtype), pulls.to(code.dtype), total, input_precision="ieee")
    places = ((part * SEGMENTS + segment) * CODES + candidates[:, None]) * SIZE + columns[None, :]
    tl.store(partial_sums + places, total, (candidates < CODES)[:, None] & (columns < SIZE)[None, :])


def _sizes(codebooks: Tensor) -> dict[str, int]:
    segments, codes, size = codebooks.shape
    # Float32 products do not use the tensor cores, and need smaller tiles to stay in registers.
    most = 32 if codebooks.dtype == torch.float32 else 128
    return {
        "SEGMENTS": segments,
        "CODES": codes,
        "SIZE": size,
        "ROWS": ROWS,
        "CODE_BLOCK": min(max(triton.next_power_of_2(codes), 16), most),
        "SIZE_BLOCK": min(max(triton.next_power_of_2(size), 16), most // 2),
    }


def search(concepts: Tensor, codebooks: Tensor, codes: Tensor, distances: Tensor) -> None:
    grid = (triton.cdiv(len(concepts), ROWS), len(codebooks))
    codes_search[grid](concepts, codebooks, codes, distances, len(concepts), **_sizes(codebooks))


def backward(grad: Tensor, concepts: Tensor, codebooks: Tensor, codes: Tensor) -> Tensor:
    sizes = _sizes(codebooks)
    parts = triton.cdiv(len(concepts), ROWS_A_PARTIAL_SUM)
    tiles = triton.cdiv(sizes["CODES"], sizes["CODE_BLOCK"]) * triton.cdiv(sizes["SIZE"], sizes["SIZE_BLOCK"])
    partial_sums = codebooks.new_empty(parts, *codebooks.shape, dtype=torch.float32)
    codes_backward[(parts, len(codebooks), tiles)](
        grad, concepts, codebooks, codes, partial_sums, len(concepts), ROWS_A_PARTIAL_SUM, **sizes
    )
    return partial_sums.sum(0).to(codebooks.dtype)
