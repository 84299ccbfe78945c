"""Each fused operation against its definition, in values and gradients, on a given device."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .attention import attention, attention_definition
from .codes import nearest_codes, nearest_codes_definition
from .cross_entropy import IGNORE, head_loss, head_loss_definition
from .pool import pool_norm, pool_norm_definition
from .routes import History, Routing, Sources, StackedHistory, StackedSources
from .varlen import Documents

#: The largest error allowed, as a share of the norm of each result or gradient.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
EPS = 1e-6


@dataclass(frozen=True)
class Sizes:
    """The defaults are awkward on purpose: nothing is a power of two or a multiple of the chunk."""

    batch: int = 2
    length: int = 11
    width: int = 42
    chunk: int = 3
    layers: int = 3
    segments: int = 2
    codes: int = 19
    vocab_size: int = 101
    head_size: int = 16
    #: Query heads for each head of keys and values.
    group: int = 1
    #: Whether rows hold several documents.
    packed: bool = True


@dataclass(frozen=True)
class Case:
    name: str
    fused: Callable[..., Any]
    definition: Callable[..., Any]
    shapes: Sequence[Sequence[int]]

    def inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        # Off centre, so that a norm that forgot its mean would fail.
        values = (torch.randn(tuple(shape), generator=generator, device=device) + 0.3 for shape in self.shapes)
        return [value.to(dtype).requires_grad_() for value in values]


def _routing(x: Tensor, first: Tensor, second: Tensor, static: Tensor | None, softmax: bool) -> Routing:
    # Scaled as in a model, where neither the GELU nor the softmax is saturated. Powers of 2 round nothing.
    return Routing(x, first * 2 ** -round(math.log2(x.shape[2]) / 2 + 1), second / 4, static, softmax)


def _within(history_type: Any, softmax: bool, start: Tensor, *tensors: Tensor) -> list[Tensor]:
    history = history_type(len(tensors) // 4)
    results = [history.start(start)]
    for layer in range(0, len(tensors), 4):
        x, first, second, static = tensors[layer : layer + 4]
        results += history.mix(_routing(x, first, second, static, softmax))
    return results


def _across(sources_type: Any, layers: int, rate: int, eps: float | None, x: Tensor, *tensors: Tensor) -> list[Tensor]:
    states, firsts, seconds, scales, shifts = (tensors[i * layers : (i + 1) * layers] for i in range(5))
    sources = sources_type(states, layers, x.shape[1], rate, eps)
    routings = [_routing(x, first, second, None, True) for first, second in zip(firsts, seconds, strict=True)]
    return [sources.read(reader, routings[reader], scales[reader], shifts[reader]) for reader in range(layers)]


def _forecast(sources_type: Any, rate: int, x: Tensor, state: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    sources = sources_type([state], 2, x.shape[1], rate, EPS)
    return sources.read(1, sources.read(0, x, scale, shift), shift, scale)


def _distances(search: Any, concepts: Tensor, codebooks: Tensor) -> list[Tensor]:
    """Codes are judged by the distance that they give, since near ties may fall either way."""
    codes, distances = search(concepts, codebooks)
    chosen = codebooks.detach()[torch.arange(len(codebooks), device=codes.device), codes]
    return [distances, (chosen.double() - concepts.detach().view(chosen.shape)).square().sum(-1)]


def _head(loss: Any, hidden: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    targets = (len(weight) - 1 - 37 * torch.arange(len(hidden), device=hidden.device)) % len(weight)
    targets[1::5] = IGNORE
    return loss(hidden * hidden.shape[1] ** -0.5, weight, targets, 0.01)


def _in_documents(attend: Any, window: int | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    batch, length = query.shape[:2]
    starts = sorted({0, 1, length // 4, *range(length, (batch + 1) * length, length)})
    documents = Documents(torch.tensor(starts, dtype=torch.int32, device=query.device), query.new_empty(length, 0))
    return attend(query, key, value, window, documents)


def cases(sizes: Sizes) -> Iterator[Case]:
    batch, length, width, chunk, layers = sizes.batch, sizes.length, sizes.width, sizes.chunk, sizes.layers
    state = (batch, length, width)
    pooling: dict[str, Any] = {"chunk": chunk, "eps": EPS}
    yield Case("pooling", partial(pool_norm, **pooling), partial(pool_norm_definition, **pooling), [state])

    fused: Callable[..., Any]
    plain: Callable[..., Any]
    shapes: list[Sequence[int]]
    shapes = [(batch, length // chunk, width), (sizes.segments, sizes.codes, width // sizes.segments)]
    searches = partial(_distances, nearest_codes), partial(_distances, nearest_codes_definition)
    yield Case("nearest code", *searches, shapes)

    shapes = [state, *(shape for n in range(2, layers + 2) for shape in (state, (n, width), (n, n), (n,)))]
    for name, softmax in ("route within a stack", False), ("route within the decoder", True):
        yield Case(name, partial(_within, History, softmax), partial(_within, StackedHistory, softmax), shapes)

    for kind, rate, eps in ("pooled", 1, None), ("token", 1, EPS), ("concept", chunk, EPS):
        each = [(batch, length // rate, width), (layers, width), (layers, layers), (width,), (width,)]
        fused, plain = (partial(_across, sources, layers, rate, eps) for sources in (Sources, StackedSources))
        yield Case(f"route from {kind} states", fused, plain, [state, *(s for s in each for _ in range(layers))])

    shapes = [state, (batch, length // chunk, width), (width,), (width,)]
    fused, plain = (partial(_forecast, sources, chunk) for sources in (Sources, StackedSources))
    yield Case("route from the forecast", fused, plain, shapes)

    sliced = partial(head_loss, slice_rows=batch * length // 2 + 1)
    head = [(batch * length, width), (sizes.vocab_size, width)]
    yield Case("output loss", partial(_head, sliced), partial(_head, head_loss_definition), head)

    for name, window in ("attention", None), ("windowed attention", length // 3):
        fused, plain = partial(attention, window=window), partial(attention_definition, window=window)
        shapes = [(batch, length, heads, sizes.head_size) for heads in (2 * sizes.group, 2, 2)]
        yield Case(name, fused, plain, shapes)
        if sizes.packed:
            fused, plain = (partial(_in_documents, each, window) for each in (attention, attention_definition))
            yield Case(f"{name} within documents", fused, plain, shapes)


def _values_and_gradients(function: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    result = function(*inputs)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    generator = torch.Generator().manual_seed(1)
    # Rounded to bf16, so that both sides get exactly the same output gradients.
    loss = sum((out * torch.randn(out.shape, generator=generator).bfloat16().to(out)).sum() for out in outputs)
    grads = torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)  # type: ignore[arg-type]
    return [*outputs, *grads]


@contextmanager
def _without_tf32() -> Iterator[None]:
    """NVIDIA's containers turn it on, and its 10 bits would look like a fault in float32."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@_without_tf32()
def largest_error(case: Case, device: torch.device, dtype: torch.dtype) -> float:
    """The worst relative error of any result or gradient, against the definition in float64."""
    inputs = case.inputs(device, dtype)
    exact_inputs = [each.detach().double().requires_grad_() for each in inputs]
    found, exact = (
        _values_and_gradients(case.fused, inputs),
        _values_and_gradients(case.definition, exact_inputs),
    )
    errors = [(a.double() - b).norm() / b.norm().clamp(min=1e-3) for a, b in zip(found, exact, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def check_kernels(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> None:
    advice = "Check this GPU and the versions of torch, triton and flash-attn, or do without: train.kernels=torch"
    for case in cases(sizes):
        try:
            error = largest_error(case, device, dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # compilers and optional libraries fail in many ways
            raise InputError(f"the {case.name} kernel cannot run on {device}: {failure!r}. {advice}") from None
        if error > TOLERANCE[dtype]:
            raise InputError(
                f"the {case.name} kernel differs from its definition on {device} by {error:.2g} in {dtype} "
                f"(allowed: {TOLERANCE[dtype]:g}). {advice}"
            )
