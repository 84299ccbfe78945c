"""Nearest-code search, fused with the VQ loss."""

from typing import Any

import torch
from torch import Tensor

from .backend import operator, uses_triton, wide_dtype, widen


def nearest_codes_definition(concepts: Tensor, codebooks: Tensor) -> tuple[Tensor, Tensor]:
    segments = concepts.detach().unflatten(-1, (len(codebooks), 1, -1))
    distances, codes = (segments - codebooks).square().sum(-1).min(-1)
    return codes, distances


def nearest_codes(concepts: Tensor, codebooks: Tensor) -> tuple[Tensor, Tensor]:
    """Each segment's nearest code and its squared distance, both [..., S].

    Concepts are [..., S * d] and codebooks [S, N, d]. Only the codebooks get a gradient.
    """
    codes, distances = _NearestCodes.apply(concepts.detach().flatten(0, -2), codebooks)
    shape = (*concepts.shape[:-1], len(codebooks))
    return codes.view(shape), distances.view(shape)


def _outputs(concepts: Tensor, codebooks: Tensor) -> tuple[Tensor, Tensor]:
    shape = (len(concepts), len(codebooks))
    return concepts.new_empty(shape, dtype=torch.int64), concepts.new_empty(shape, dtype=wide_dtype(concepts))


def _flat_index(codes: Tensor, codebooks: Tensor) -> Tensor:
    return (codes + torch.arange(len(codebooks), device=codes.device) * codebooks.shape[1]).flatten()


def _errors(concepts: Tensor, codebooks: Tensor, codes: Tensor) -> Tensor:
    """Chosen code minus segment, [rows * S, d]."""
    chosen = codebooks.flatten(0, 1).index_select(0, _flat_index(codes, codebooks))
    return widen(chosen).sub_(concepts.reshape(chosen.shape))


@operator(_outputs)
def _search_codes(concepts: Tensor, codebooks: Tensor) -> tuple[Tensor, Tensor]:
    if uses_triton(concepts.device):
        from . import codes_triton

        codes, distances = _outputs(concepts, codebooks)
        codes_triton.search(concepts.contiguous(), codebooks.contiguous(), codes, distances)
        return codes, distances
    books = widen(codebooks)
    segments = widen(concepts).unflatten(1, (len(books), -1)).transpose(0, 1)
    # A segment's own length is the same for every code, so it is left out of the ranking.
    scores = torch.baddbmm(books.square().sum(-1).unsqueeze(1), segments, books.mT, alpha=-2)
    codes = scores.min(-1).indices.T.contiguous()
    return codes, _errors(concepts, codebooks, codes).square_().sum(-1).view(codes.shape)


@operator(lambda grad, concepts, codebooks, codes: codebooks.new_empty(codebooks.shape))
def _codebook_grad(grad: Tensor, concepts: Tensor, codebooks: Tensor, codes: Tensor) -> Tensor:
    if uses_triton(concepts.device):
        from . import codes_triton

        return codes_triton.backward(grad.contiguous(), concepts.contiguous(), codebooks.contiguous(), codes)
    pulls = _errors(concepts, codebooks, codes).mul_(2 * grad.reshape(-1, 1))
    total = pulls.new_zeros(codebooks.shape)
    total.flatten(0, 1).index_add_(0, _flat_index(codes, codebooks), pulls)
    return total.to(codebooks.dtype)


class _NearestCodes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, concepts: Tensor, codebooks: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        codes, distances = _search_codes(concepts, codebooks)
        ctx.save_for_backward(concepts, codebooks, codes)
        return codes, distances

    @staticmethod
    def backward(ctx: Any, _: None, grad: Tensor) -> tuple[None, Tensor]:
        return None, _codebook_grad(grad, *ctx.saved_tensors)
