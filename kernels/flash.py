"""The versions of flash-attn: which are installed, and which is the fastest on a GPU for a kind of layer."""

import importlib
import importlib.metadata
import inspect
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Version(NamedTuple):
    modules: tuple[str, ...]
    #: The major compute capabilities that it is built for.
    generations: tuple[int, ...]
    largest_head: int
    #: Without a window, PyTorch itself has version 2's kernel, and on Hopper cuDNN's at about twice its speed.
    beats_sdpa: bool
    #: Its name for pip.
    distribution: str


#: Best first.
VERSIONS = {
    "flash-attn 3": Version(
        ("flash_attn_3.flash_attn_interface", "flash_attn_interface"), (9,), 256, True, "flash-attn-3"
    ),
    "flash-attn 4": Version(("flash_attn.cute.interface",), (9, 10), 128, True, "flash-attn-4"),
    "flash-attn 2": Version(("flash_attn",), (8, 9, 10, 11, 12), 256, False, "flash-attn"),
}
_modules: dict[str, Any] = {}
#: Why each version that is in `_modules` as None could not be imported.
_failures: dict[str, str] = {}


def _is_installed(version: str) -> bool:
    try:
        return bool(importlib.metadata.distribution(VERSIONS[version].distribution))
    except importlib.metadata.PackageNotFoundError:
        return False


def _import(version: str, name: str) -> Any:
    # flash-attn 2.8 has an early module of version 4's name, whose backward pass has no window.
    if version == "flash-attn 4" and not _is_installed(version):
        raise ModuleNotFoundError(name)
    module = importlib.import_module(name)
    if version != "flash-attn 4":
        return module if module.flash_attn_func else None
    if "window_size_left" not in inspect.signature(module._flash_attn_bwd).parameters:
        raise ImportError(f"{name} has no windows in its backward pass; flash-attn 2 may have overwritten it")
    return module


def _load(version: str) -> Any:
    for name in VERSIONS[version].modules:
        try:
            return _import(version, name)
        except Exception as error:  # not installed, or built for other versions of what it needs
            if version not in _failures or not isinstance(error, ModuleNotFoundError):
                _failures[version] = f"{type(error).__name__}: {error}"
    return None


def _unsuitable(version: Version, generation: int, head_size: int) -> str | None:
    """Return the reason why a version cannot run on this GPU with this head size, if there is one."""
    if generation not in version.generations:
        return f"it has no kernels for compute capability {generation}"
    return f"it takes heads of at most {version.largest_head} values" if head_size > version.largest_head else None


def best(generation: int, head_size: int, windowed: bool) -> str | None:
    for name, version in VERSIONS.items():
        if not _unsuitable(version, generation, head_size) and (windowed or version.beats_sdpa):
            if name not in _modules:
                _modules[name] = _load(name)
            if _modules[name] is not None:
                return name
    return None


def advice(generation: int, head_size: int, windowed: bool) -> list[str]:
    """Say why an installed version is not used, and what to install where attention would gain by it.

    `windowed` is whether any layer has a sliding window or document masks, for which PyTorch's own kernel is
    flash-attn 2's.
    """
    chosen, lines = best(generation, head_size, windowed), []
    for name in takewhile(lambda each: each != chosen, VERSIONS):
        reason = _unsuitable(VERSIONS[name], generation, head_size) or _failures.get(name)
        if reason and _is_installed(name):
            lines.append(f"{name} is installed but not used: {reason}")
    is_slow = windowed and not (chosen and VERSIONS[chosen].beats_sdpa)
    if is_slow and not _unsuitable(VERSIONS["flash-attn 4"], generation, head_size):
        lines.append(
            "Attention with windows or document masks runs at about half speed without flash-attn 4: "
            "pip install 'ncp-pretrain[flash]'"
        )
    return lines


def attend(
    version: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    starts: Tensor | None = None,
    longest: int = 0,
) -> Tensor:
    """For a version that `best` has named. With `starts`, documents lie end to end, as [tokens, heads, head size]."""
    if version == "flash-attn 4":
        return _flash_attn_4(query, key, value, window, starts, longest)[0]
    module, limits = _modules[version], {} if window is None else {"window_size": (window, 0)}
    if starts is None:
        result = module.flash_attn_func(query, key, value, causal=True, **limits)
    else:
        bounds = starts, starts, longest, longest
        result = module.flash_attn_varlen_func(query, key, value, *bounds, causal=True, **limits)
    return result[0] if isinstance(result, tuple) else result


# Version 4 cannot be traced, and a graph break inside a recomputed block would leave the whole block uncompiled.
# So its two passes are operators.


def _limits(window: int | None, starts: Tensor | None, longest: int) -> dict[str, Any]:
    limits = {"causal": True, "window_size_left": window, "window_size_right": None if window is None else 0}
    bounds = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return {**limits} if starts is None else {**limits, **bounds}


def _results(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    *batch, length, heads, _size = query.shape
    return query.new_empty(query.shape), query.new_empty(*batch, heads, length, dtype=torch.float32)


@torch.library.custom_op("ncp::flash_attn_4", mutates_args=())
def _flash_attn_4(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, starts: Tensor | None, longest: int
) -> tuple[Tensor, Tensor]:
    (out, lse), limits = _results(query), _limits(window, starts, longest)
    with torch.cuda.device_of(query):
        inputs = (each.detach() for each in (query, key, value))
        _modules["flash-attn 4"]._flash_attn_fwd(*inputs, return_lse=True, out=out, lse=lse, **limits)
    return out, lse


def _grads(query: Tensor, key: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)


@torch.library.custom_op("ncp::flash_attn_4_backward", mutates_args=())
def _flash_attn_4_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    grad: Tensor,
    lse: Tensor,
    window: int | None,
    starts: Tensor | None,
    longest: int,
) -> tuple[Tensor, Tensor, Tensor]:
    (dq, dk, dv), limits = _grads(query, key), _limits(window, starts, longest)
    with torch.cuda.device_of(query):
        inputs = (each.detach() for each in (query, key, value, out, grad, lse))
        _modules["flash-attn 4"]._flash_attn_bwd(*inputs, dq=dq, dk=dk, dv=dv, **limits)
    return dq, dk, dv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[4])
    ctx.window, ctx.longest = inputs[3], inputs[5]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, out, lse, starts = ctx.saved_tensors
    return *_flash_attn_4_backward(query, key, value, out, grad, lse, ctx.window, starts, ctx.longest), None, None, None


_flash_attn_4.register_fake(_results)
_flash_attn_4_backward.register_fake(_grads)
_flash_attn_4.register_autograd(_backward, setup_context=_save)
