"""Triton code for the routes. States arrive as a padded tuple of pointers, and each is read once.

Counts and switches are run-time values, so that a kernel is compiled once for all layers.
"""

import triton
import triton.language as tl

from ..pool_triton import row_moments

#: States whose loads are started together. The padding is skipped in groups of this many.
GROUP = tl.constexpr(4)
RUN_TIME = ["count", "readers", "batch", "length", "positions", "rate", "has_base", "biased", "softmax"]


@triton.jit
def _source_row(position, length, rate):
    """The source row that a position reads, and whether there is one."""
    sequence = position // length
    index = (position - sequence * length + 1) // rate - 1
    return (sequence * (length // rate) + index).to(tl.int64), index >= 0


@triton.jit
def _pick(table, j):
    pointer = table[0]
    for i in tl.static_range(1, len(table)):
        pointer = tl.where(j == i, table[i], pointer)
    return pointer


@triton.jit
def _source(source, moments, j, row, rows, columns, present, WIDTH: tl.constexpr):
    values = tl.load(source + row * WIDTH + columns, (columns < WIDTH) & present, 0.0).to(tl.float32)
    if moments is not None:
        mean = tl.load(moments + 2 * j * rows + row, present, 0.0)
        values = (values - mean) * tl.load(moments + (2 * j + 1) * rows + row, present, 0.0)
    return values


@triton.jit
def _tile(matrix, rows, row_count, columns, column_count):
    """The places of these rows and columns in a dense matrix, and which of them exist."""
    inside = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return matrix + rows[:, None] * column_count + columns[None, :], inside


@triton.jit
def _load_tile(matrix, rows, row_count, columns, column_count):
    places, inside = _tile(matrix, rows, row_count, columns, column_count)
    return tl.load(places, inside, 0.0)


@triton.jit
def _store_tile(matrix, rows, row_count, columns, column_count, values):
    places, inside = _tile(matrix, rows, row_count, columns, column_count)
    tl.store(places, values, inside)


@triton.jit
def _normal_cdf(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit(do_not_specialize=RUN_TIME)
def route_weigh(
    x,
    first,
    second,
    static,
    hiddens,
    weights,
    count,
    positions,
    biased,
    softmax,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    rows, lanes = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN), tl.arange(0, LANES)
    hidden = tl.zeros([SPAN, LANES], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inputs, matrix = _load_tile(x, rows, positions, columns, WIDTH), _load_tile(first, lanes, count, columns, WIDTH)
        hidden = tl.dot(inputs, tl.trans(matrix), hidden, input_precision="ieee")
    tail = _load_tile(second, lanes, count, lanes, count).to(tl.float32)
    logits = tl.dot(hidden * _normal_cdf(hidden), tl.trans(tail), input_precision="ieee")
    logits += tl.load(static + lanes, (lanes < count) & (biased != 0), 0.0).to(tl.float32)[None, :]
    if softmax:
        logits = tl.where((lanes < count)[None, :], logits, float("-inf"))
        logits = tl.exp(logits - tl.max(logits, axis=1)[:, None])
        logits /= tl.sum(logits, axis=1)[:, None]
    _store_tile(hiddens, rows, positions, lanes, count, hidden)
    _store_tile(weights, rows, positions, lanes, count, logits)


@triton.jit(do_not_specialize=RUN_TIME)
def route_mix(
    sources,
    moments,
    weights,
    base,
    scale,
    shift,
    out,
    count,
    batch,
    length,
    rate,
    has_base,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tiles: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    position = tl.program_id(0) // tiles
    columns = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    inside, place = columns < WIDTH, position.to(tl.int64) * WIDTH + columns
    row, present = _source_row(position, length, rate)
    rows = batch * (length // rate)
    weights += position.to(tl.int64) * count
    start = tl.load(base + place, inside & (has_base != 0), 0.0)
    total = tl.zeros([BLOCK], tl.float32)
    for group in tl.static_range(0, len(sources), GROUP):
        if group < count:
            for j in tl.static_range(group, group + GROUP):
                values = _source(sources[j], moments, j, row, rows, columns, present & (j < count), WIDTH)
                total += tl.load(weights + j, j < count, 0.0) * values
    if scale is not None:
        total = total * tl.load(scale + columns, inside, 0.0) + tl.load(shift + columns, inside, 0.0)
    tl.store(out + place, total + start.to(tl.float32), inside)


@triton.jit(do_not_specialize=RUN_TIME)
def route_dots(
    grads,
    sources,
    moments,
    weights,
    scale,
    all_dots,
    channel_sums,
    count,
    batch,
    length,
    rate,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The gradients of the weights, the scale and the shift, as partial sums over SPAN positions, ROWS at a time."""
    tiles: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    part, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    columns = tile * BLOCK + tl.arange(0, BLOCK)
    inside, position_count, row_count = columns < WIDTH, batch * length, batch * (length // rate)
    by_scale, by_shift = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    if scale is not None:
        gain = tl.load(scale + columns, inside, 0.0)[None, :]
    for start in range(0, SPAN, ROWS):
        positions = part * SPAN + start + tl.arange(0, ROWS)
        live, wide = positions < position_count, positions.to(tl.int64)
        rows, present = _source_row(positions, length, rate)
        present = (present & live)[:, None]
        grad = _load_tile(grads, wide, position_count, columns, WIDTH)
        inner = grad.to(tl.float32)
        if scale is not None:
            inner *= gain
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        for j in tl.range(count, num_stages=STAGES):
            values = _source(_pick(sources, j), moments, j, rows[:, None], row_count, columns[None, :], present, WIDTH)
            dots = tl.sum(inner * values, axis=1)
            tl.store(all_dots + tl.cast(tile * count + j, tl.int64) * position_count + wide, dots, live)
            if scale is not None:
                total += tl.load(weights + wide[:, None] * count + j, present, 0.0) * values
        if scale is not None:
            by_scale += tl.sum(grad.to(tl.float32) * total, axis=0)
            by_shift += tl.sum(grad.to(tl.float32), axis=0)
    if scale is not None:
        channel_sums += part.to(tl.int64) * 2 * WIDTH + columns
        tl.store(channel_sums, by_scale, inside)
        tl.store(channel_sums + WIDTH, by_shift, inside)


@triton.jit(do_not_specialize=RUN_TIME)
def route_weigh_backward(
    dots,
    hiddens,
    weights,
    first,
    second,
    base,
    by_x,
    by_hiddens,
    tail_sums,
    count,
    positions,
    has_base,
    softmax,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    part = tl.program_id(0).to(tl.int64)
    rows, lanes = part * SPAN + tl.arange(0, SPAN), tl.arange(0, LANES)
    by_logit = tl.zeros([SPAN, LANES], tl.float32)
    for tile in tl.range(TILES, loop_unroll_factor=4):
        places = dots + (tile * count + lanes.to(tl.int64))[None, :] * positions + rows[:, None]
        by_logit += tl.load(places, (rows < positions)[:, None] & (lanes < count)[None, :], 0.0)
    if softmax:
        shares = _load_tile(weights, rows, positions, lanes, count)
        by_logit = shares * (by_logit - tl.sum(shares * by_logit, axis=1)[:, None])
    hidden = _load_tile(hiddens, rows, positions, lanes, count)
    cdf = _normal_cdf(hidden)
    tail_sums += part * (count + 1) * count
    _store_tile(tail_sums, lanes, count, lanes, count, tl.dot(tl.trans(by_logit), hidden * cdf, input_precision="ieee"))
    tl.store(tail_sums + count * count + lanes, tl.sum(by_logit, axis=0), lanes < count)

    tail = _load_tile(second, lanes, count, lanes, count).to(tl.float32)
    slope = cdf + hidden * 0.3989422804014327 * tl.exp(-0.5 * hidden * hidden)
    by_hidden = (tl.dot(by_logit, tail, input_precision="ieee") * slope).to(first.dtype.element_ty)
    _store_tile(by_hiddens, rows, positions, lanes, LANES, by_hidden)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        total = tl.dot(by_hidden, _load_tile(first, lanes, count, columns, WIDTH), input_precision="ieee")
        total += _load_tile(base, rows, positions * has_base, columns, WIDTH).to(tl.float32)
        _store_tile(by_x, rows, positions, columns, WIDTH, total)


@triton.jit(do_not_specialize=RUN_TIME)
def route_gather(
    grads,
    weights,
    scales,
    out,
    count,
    readers,
    batch,
    length,
    RATE: tl.constexpr,
    WIDTH: tl.constexpr,
    READERS: tl.constexpr,
    SOURCES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    """At each position, [sources, readers] @ [readers, columns] on the tensor cores."""
    tiles: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    part, columns = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    lanes, sources = tl.arange(0, READERS), tl.program_id(1) * SOURCES + tl.arange(0, SOURCES)
    starts = grads[0] + tl.zeros([READERS], tl.int32)
    for i in tl.static_range(1, READERS):
        starts = tl.where(lanes == i, grads[i], starts)
    gains = _load_tile(scales, lanes, readers, columns, WIDTH)
    inside = (lanes < readers)[:, None] & (columns < WIDTH)[None, :]
    each = length // RATE
    for row in range(part * ROWS, tl.minimum((part + 1) * ROWS, batch * each)):
        sequence = row // each
        total = tl.zeros([SOURCES, BLOCK], tl.float32)
        for turn in tl.static_range(RATE):
            index = (row - sequence * each + 1) * RATE - 1 + turn
            position = tl.cast(sequence * length + index, tl.int64)
            grad = tl.load(starts[:, None] + (position * WIDTH + columns)[None, :], inside & (index < length), 0.0)
            shares = _load_tile(weights + position * readers * count, lanes, readers * (index < length), sources, count)
            scaled = (grad.to(tl.float32) * gains).to(grad.dtype)
            total = tl.dot(tl.trans(shares).to(grad.dtype), scaled, total, input_precision="ieee")
        places = out + ((sources.to(tl.int64) * (batch * each) + row) * WIDTH)[:, None] + columns[None, :]
        tl.store(places, total, (sources < count)[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def route_moments(sources, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, j, rows = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(0)
    columns = tl.arange(0, BLOCK)
    values = tl.load(_pick(sources, j) + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    mean, rstd = row_moments(values, columns < WIDTH, eps, WIDTH)
    tl.store(out + 2 * j * rows + row, mean)
    tl.store(out + (2 * j + 1) * rows + row, rstd)
