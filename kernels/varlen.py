"""Attention within documents that lie end to end, for the tensors that flash kernels do not take.

Tensors are [tokens, heads, head size]. Both passes are operators, so compiled blocks know nothing of the documents.
"""

from collections.abc import Iterator
from itertools import pairwise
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


def _tiles(starts: Tensor, window: int | None, like: Tensor) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Queries, the keys within their reach, and a mask to add to their scores unless they are plainly causal."""
    bounds, groups = starts.tolist(), [[0]]
    for end in bounds[1:]:
        if len(groups[-1]) > 1 and end - groups[-1][0] > SHARED_TOKENS:
            groups.append([groups[-1][-1]])
        groups[-1].append(end)
    band = None
    for group in groups:
        first, end = group[0], group[-1]
        if len(group) > 2:
            mask = like.new_full((end - first, end - first), -torch.inf)
            for start, stop in pairwise(group):
                mask[start - first : stop - first, start - first : stop - first] = 0
            yield slice(first, end), slice(first, end), _within_reach(mask, 0, window)
            continue
        head = slice(first, end if window is None else min(first + window + 1, end))  # the window hides nothing here
        yield head, head, None
        for start in range(head.stop, end, BAND_QUERIES):
            assert window is not None
            if band is None:
                band = _within_reach(like.new_zeros(BAND_QUERIES, window + BAND_QUERIES), window, window)
            count = min(BAND_QUERIES, end - start)
            yield slice(start, start + count), slice(start - window, start + count), band[:count, : count + window]


def _within_reach(mask: Tensor, earlier: int, window: int | None) -> Tensor:
    """For keys of which `earlier` lie before the first query."""
    hidden = torch.full_like(mask, -torch.inf)
    return mask + hidden.triu(earlier + 1) + (0 if window is None else hidden.tril(earlier - window - 1))


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [each[None].transpose(1, 2) for each in tensors]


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
    query, key, value, outs, lses = _by_head(query, key, value, out, lse)
    for own, seen, mask in _tiles(starts, window, query):
        outs[:, :, own], lses[:, :, own] = aten._scaled_dot_product_flash_attention_for_cpu(
            query[:, :, own], key[:, :, seen], value[:, :, seen], 0.0, mask is None, attn_mask=mask
        )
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
        (*inputs, grad), (out, lse, *seeds, _, _), options = _efficient(
            [query, key, value, grad], starts, longest, window
        )
        bounds = starts, starts, longest, longest
        found = aten._efficient_attention_backward(
            grad, *inputs, None, out, *bounds, lse, 0.0, *seeds, _CAUSAL, False, **options
        )
        for result, each in zip(results, found, strict=False):
            result.copy_(each[0, ..., : result.shape[2]])
        return results
    grad, query, key, value, out, lse, by_query, *by_seen = _by_head(grad, query, key, value, out, lse, *results)
    for own, seen, mask in _tiles(starts, window, query):
        tensors = grad[:, :, own], query[:, :, own], key[:, :, seen], value[:, :, seen], out[:, :, own], lse[:, :, own]
        by_query[:, :, own], *found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, mask is None, attn_mask=mask
        )
        earlier = own.start - seen.start
        for total, each in zip(by_seen, found, strict=True):
            total[:, :, own] = each[:, :, earlier:]
            if earlier:
                total[:, :, seen.start : own.start] += each[:, :, :earlier]
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.limits = inputs[4:]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_varlen_attention_backward(grad, *ctx.saved_tensors, *ctx.limits), None, None, None


varlen_attention.register_fake(_results)
_varlen_attention_backward.register_fake(_grads)
varlen_attention.register_autograd(_backward, setup_context=_save)
