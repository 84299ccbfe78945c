"""Causal attention with an optional window, through the fastest back end that is installed.

Tensors are [B, T, heads, head size], and each head of keys and values may serve a group of query heads.
A window counts earlier positions, so a query sees window + 1 keys.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import flash
from .backend import is_torch_only
from .varlen import Documents, varlen_attention

#: Queries in one call of the banded path, whose mask is this many rows high whatever the length.
BAND_QUERIES = 256
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Which of the key positions [..., K] each query position [..., Q] may see: [..., Q, K]."""
    distance = queries.unsqueeze(-1) - keys.unsqueeze(-2)
    return distance >= 0 if window is None else (distance >= 0) & (distance <= window)


def for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Keys or values, repeated for each query head of their group."""
    group = query.shape[2] // shared.shape[2]
    return shared if group == 1 else shared.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3)


def attention_definition(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, documents: Documents | None = None
) -> Tensor:
    key, value = for_each_head(key, query), for_each_head(value, query)
    positions = torch.arange(query.shape[1], device=query.device)
    seen = visible(positions, positions, window)
    if documents is not None:
        places = torch.arange(query.shape[:2].numel(), device=query.device).view(query.shape[:2])
        numbers = (places[..., None] >= documents.starts).sum(-1)
        seen = seen & (numbers[:, None, :, None] == numbers[:, None, None])
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value)


def flash_generation(device: torch.device, dtype: torch.dtype, head_size: int) -> int:
    """The GPU's major compute capability if flash kernels can take these tensors, else 0."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16) or head_size % 8 or head_size > 256:
        return 0
    major = torch.cuda.get_device_capability(device)[0]
    return major if major >= 8 else 0


@torch.compiler.assume_constant_result
def _choice(device: torch.device, dtype: torch.dtype, head_size: int, windowed: bool, packed: bool = False) -> str:
    generation = flash_generation(device, dtype, head_size)
    if generation and not is_torch_only() and (version := flash.best(generation, head_size, windowed or packed)):
        return version
    if not (windowed or packed):
        return "SDPA"
    return "varlen_attn" if generation else "SDPA by document" if packed else "SDPA in bands"


@torch.compiler.assume_constant_result
def _takes_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return bool(flash_generation(device, dtype, head_size))


def attention_backend(
    device: torch.device, dtype: torch.dtype, head_size: int, windows: bool = True, packed: bool = False
) -> str:
    """For people: what serves each kind of layer."""
    full, windowed = (_choice(device, dtype, head_size, each, packed) for each in (False, windows))
    return full if full == windowed else f"{full}, and {windowed} for windows"


def attention(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, documents: Documents | None = None
) -> Tensor:
    """With `documents`, a query sees only its own."""
    batch, length = query.shape[:2]
    if length == 0:
        return query
    if window is not None and window >= length - 1:
        window = None
    choice = _choice(query.device, query.dtype, query.shape[-1], window is not None, documents is not None)
    if documents is not None:
        return _varlen(choice, query, key, value, window, documents.starts, documents.longest.shape[0])
    if choice in flash.VERSIONS:
        return flash.attend(choice, query, key, value, window)
    if window is None:
        return masked_attention(query, key, value, None, causal=True)
    if choice != "varlen_attn":
        return _banded(query, key, value, window)
    starts = torch.arange(batch + 1, device=query.device, dtype=torch.int32) * length
    return _varlen(choice, query, key, value, window, starts, length)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    """PyTorch's SDPA. cuDNN builds a slow plan for every new shape, so it is left to training, which has few."""
    any_shape = query.is_cuda and not (torch.compiler.is_compiling() or torch.is_grad_enabled())
    is_grouped = key.shape[2] != query.shape[2]
    # Of a GPU's fused kernels, only flash attention's and cuDNN's take groups; the rest would form all the scores.
    if is_grouped and query.is_cuda and not (mask is None and _takes_flash(query.device, query.dtype, query.shape[3])):
        key, value, is_grouped = for_each_head(key, query), for_each_head(value, query), False
    with sdpa_kernel(_WITHOUT_CUDNN) if any_shape else nullcontext():
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        result = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, enable_gqa=is_grouped)
    return result.transpose(1, 2)


def _varlen(
    choice: str, query: Tensor, key: Tensor, value: Tensor, window: int | None, starts: Tensor, longest: int
) -> Tensor:
    if choice not in flash.VERSIONS and (query.is_cuda or choice == "varlen_attn"):
        key, value = for_each_head(key, query), for_each_head(value, query)
    packed = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
    result: Any
    if choice in flash.VERSIONS:
        result = flash.attend(choice, *packed, window, starts, longest)
    elif choice == "varlen_attn":
        from torch.nn.attention.varlen import varlen_attn

        result = varlen_attn(
            *packed, starts, starts, longest, longest, window_size=(-1 if window is None else window, 0)
        )
    else:
        result = varlen_attention(*packed, starts, longest, window)[0]
    return result.view(query.shape)


def _banded(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    """Each group of queries meets only the keys within its reach."""
    length = query.shape[1]
    positions = torch.arange(window + BAND_QUERIES, device=query.device)
    hidden = ~visible(positions[window:], positions, window)
    band = query.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    # Up to here the window hides nothing.
    head = slice(0, window + 1)
    parts = [masked_attention(query[:, head], key[:, head], value[:, head], None, causal=True)]
    for start in range(window + 1, length, BAND_QUERIES):
        stop = min(start + BAND_QUERIES, length)
        keys, mask = slice(start - window, stop), band[: stop - start, : stop - start + window]
        parts.append(masked_attention(query[:, start:stop], key[:, keys], value[:, keys], mask))
    return torch.cat(parts, 1)
