"""Attention within documents that lie end to end, for the tensors that flash kernels do not take.

Tensors are [tokens, heads, head size]. Both passes are operators, so compiled blocks know nothing of the documents.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import wide_dtype

#: On a CPU, short documents share one call of up to this many tokens, and a window moves this many queries at a time.
SHARED_TOKENS, BAND_QUERIES = 96, 256
_CAUSAL = 1  # as the memory-efficient kernel numbers its masks
aten = torch.ops.aten


class Documents(NamedTuple):
    """Where the documents of a batch lie, with its rows end to end."""

    #: int32 [documents + 1]: where each starts, and then the end of the last.
    starts: Tensor
    #: [a length that no document exceeds, 0]. The compiler would take a number for a constant, but not a size.
    longest: Tensor

    @classmethod
    def at(cls, starts: Tensor, longest: int) -> "Documents":
        documents = cls(starts, starts.new_empty(max(longest, 2), 0))  # it takes a size of 1 for a constant too
        for each in documents:
            torch._dynamo.mark_dynamic(each, 0)
        return documents


class Tile(NamedTuple):
    """One call of the CPU's kernel."""

    queries: slice
    #: Those within the queries' reach.
    keys: slice
    #: Added to the scores; None if they are plainly causal.
    mask: Tensor | None = None
    #: Documents of one length that follow each other go as a batch.
    batch: int = 1

    def of(self, span: slice, *tensors: Tensor) -> list[Tensor]:
        return [each[span].unflatten(0, (self.batch, -1)).transpose(1, 2) for each in tensors]


@lru_cache(maxsize=8)  # all layers and both passes ask for the same few
def _tiles(bounds: tuple[int, ...], window: int | None, dtype: torch.dtype) -> list[Tile]:
    groups, tiles = [[0]], list[Tile]()
    for end in bounds[1:]:
        if len(groups[-1]) > 1 and end - groups[-1][0] > SHARED_TOKENS:
            groups.append([groups[-1][-1]])
        groups[-1].append(end)
    band = None
    for group in groups:
        first, end = group[0], group[-1]
        if len(group) > 2:
            numbers = torch.arange(len(group) - 1).repeat_interleave(torch.tensor(group).diff())
            mask = torch.where(numbers[:, None] == numbers, 0, -torch.inf).to(dtype)
            tiles.append(Tile(slice(first, end), slice(first, end), _within_reach(mask, 0, window)))
            continue
        stop = end if window is None else min(first + window + 1, end)  # up to here the window hides nothing
        last = tiles[-1] if tiles and tiles[-1].mask is None else None
        if last and first - last.queries.start == last.batch * (stop - first):
            tiles[-1] = Tile(both := slice(last.queries.start, stop), both, None, last.batch + 1)
        else:
            tiles.append(Tile(slice(first, stop), slice(first, stop)))
        for start in range(stop, end, BAND_QUERIES):
            assert window is not None
            if band is None:
                band = _within_reach(torch.zeros(BAND_QUERIES, window + BAND_QUERIES, dtype=dtype), window, window)
            count = min(BAND_QUERIES, end - start)
            keys = slice(start - window, start + count)
            tiles.append(Tile(slice(start, start + count), keys, band[:count, : count + window]))
    return tiles


def _within_reach(mask: Tensor, earlier: int, window: int | None) -> Tensor:
    """For keys of which `earlier` lie before the first query."""
    hidden = torch.full_like(mask, -torch.inf)
    return mask + hidden.triu(earlier + 1) + (0 if window is None else hidden.tril(earlier - window - 1))


def _efficient(inputs: list[Tensor], starts: Tensor, longest: int, window: int | None) -> tuple[Any, ...]:
    """PyTorch's memory-efficient kernel. Returns the padded inputs, its results, and the options of both passes."""
    size = inputs[0].shape[-1]
    padded = [F.pad(each, (0, -size % 8))[None].contiguous() for each in inputs]
    options = {"scale": size**-0.5, "window_size": None if window is None else window + 1}
    bounds = starts, starts, longest, longest
    return padded, aten._efficient_attention_forward(*padded[:3], None, *bounds, 0.0, _CAUSAL, True, **options), options


def _results(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide_dtype(query))


@torch.library.custom_op("ncp::varlen_attention", mutates_args=())
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int, window: int | None
) -> tuple[Tensor, Tensor]:
    """The result, and on a CPU each query's logsumexp. On a GPU, keys and values need a head for each query head."""
    out, lse = _results(query)
    if query.is_cuda:
        return out.copy_(_efficient([query, key, value], starts, longest, window)[1][0][0, ..., : out.shape[2]]), lse
    for tile in _tiles(tuple(starts.tolist()), window, query.dtype):
        inputs = *tile.of(tile.queries, query), *tile.of(tile.keys, key, value)
        found = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, tile.mask is None, attn_mask=tile.mask)
        for place, each in zip(tile.of(tile.queries, out, lse), found, strict=True):
            place.copy_(each)
    return out, lse


def _grads(grad: Tensor, query: Tensor, key: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)


@torch.library.custom_op("ncp::varlen_attention_backward", mutates_args=())
def _varlen_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    starts: Tensor,
    longest: int,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    results = _grads(grad, query, key)
    if query.is_cuda:
        # Its logsumexp has room for the longest document in each, too much to keep. Its own derivative has no window.
        (*padded, grad), (out, lse, *seeds, _, _), options = _efficient(
            [query, key, value, grad], starts, longest, window
        )
        bounds = starts, starts, longest, longest
        found = aten._efficient_attention_backward(
            grad, *padded, None, out, *bounds, lse, 0.0, *seeds, _CAUSAL, False, **options
        )
        for result, each in zip(results, found, strict=False):
            result.copy_(each[0, ..., : result.shape[2]])
        return results
    for tile in _tiles(tuple(starts.tolist()), window, query.dtype):
        inputs = *tile.of(tile.queries, grad, query), *tile.of(tile.keys, key, value), *tile.of(tile.queries, out, lse)
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, 0.0, tile.mask is None, attn_mask=tile.mask
        )
        if earlier := tile.queries.start - tile.keys.start:  # keys that earlier tiles have met too
            for total, each in zip(tile.of(tile.keys, *results[1:]), found[1:], strict=True):
                total[:, :, :earlier] += each[:, :, :earlier]
        for place, each in zip(tile.of(tile.queries, *results), found, strict=True):
            place.copy_(each[:, :, -place.shape[2] :])
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.limits = inputs[4:]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_varlen_attention_backward(grad, *ctx.saved_tensors, *ctx.limits), None, None, None


varlen_attention.register_fake(_results)
_varlen_attention_backward.register_fake(_grads)
varlen_attention.register_autograd(_backward, setup_context=_save)
