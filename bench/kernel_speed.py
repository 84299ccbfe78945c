"""Each kernel against compiled PyTorch and against a copy: `python bench/kernel_speed.py`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from measure import Work, device_name, seconds, show, this_device
from torch import Tensor

from ncp.kernels.codes import nearest_codes
from ncp.kernels.pool import _pool_norm, _pool_norm_backward, pool_norm_definition, whole_chunks
from ncp.kernels.routes import Routing, ops, spread

CHUNK, EPS = 4, 1e-6


class Sizes(NamedTuple):
    tokens: int
    width: int
    layers: int


RELEASED, LAPTOP = Sizes(8192, 4096, 16), Sizes(2048, 512, 8)


@dataclass(frozen=True)
class Kernel:
    name: str
    fused: Work
    #: The same result in plain PyTorch, for the compiler.
    plain: Work
    #: Token states that must be read or written, at the least.
    states: float


def _sum(sources: list[Tensor], weights: Tensor, rate: int) -> Tensor:
    terms = [weights[..., j, None] * spread(each, rate, weights.shape[1]) for j, each in enumerate(sources)]
    return sum(terms[1:], terms[0])


def _route(kind: str, count: int, rate: int, sizes: Sizes, random: Callable[..., Tensor]) -> Iterator[Kernel]:
    """With its router. A route within a stack mixes its own input; the others add normalised sources to theirs."""
    tokens, width, readers = sizes
    sources = [random(1, tokens // rate, width) for _ in range(count)]
    grads = [random(1, tokens, width) for _ in range(readers)]
    within, held, grad = kind == "earlier", count / rate, grads[0]
    x, scales = sources[-1] if within else grads[1], random(readers, width).float()
    routing = Routing(x, random(count, width) * width**-0.5, random(count, count), None, True)
    scale, moments = (None, None) if within else (scales[0], ops.route_moments(sources, EPS))
    fused = partial(ops.route, x, sources, moments, rate, *routing[1:], scale, scale)
    _, hidden, weights = fused()

    def read() -> list[Tensor]:
        return (
            sources if moments is None else [(each - at[0]) * at[1] for each, at in zip(sources, moments, strict=True)]
        )

    def forward() -> Tensor:
        total = _sum(read(), routing.weights(), rate)
        return (total if scale is None else x + scale * total + scale).to(x.dtype)

    def backward() -> tuple[Tensor, ...]:
        inner = grad.float() if scale is None else grad * scale
        dots = torch.stack([(inner * spread(each, rate, tokens)).sum(-1) for each in read()], -1)
        by_logit = weights * (dots - (weights * dots).sum(-1, keepdim=True))
        by_hidden = torch.ops.aten.gelu_backward(by_logit @ routing.second.float(), hidden).to(x.dtype)
        results: tuple[Tensor, ...] = by_hidden @ routing.first + (0 if within else grad), by_hidden[0].T @ x[0]
        results += by_logit[0].T @ F.gelu(hidden[0]), by_logit.sum((0, 1))
        return results if within else (*results, (grad * _sum(read(), weights, rate)).sum((0, 1)), grad.sum((0, 1)))

    name, saved = f"route from {count} {kind} states", (hidden, weights, routing.first, routing.second)
    yield Kernel(name, fused, forward, held + 2 - within)
    yield Kernel(
        f"{name}, backward",
        partial(
            ops.route_backward, grad, None if within else grad, x, sources, moments, rate, *saved, True, scale, True
        ),
        backward,
        held + 3 - within,
    )
    if within:
        summed = partial(ops.route_sum, sources, weights, grad)
        yield Kernel(
            f"gather from {count} readers", summed, lambda: (grad + _sum(sources, weights, 1)).to(x.dtype), held + 2
        )
        return
    all_weights = random(1, tokens, readers, count).float()

    def gathered(j: int) -> Tensor:
        total = _sum([grad * each for grad, each in zip(grads, scales, strict=True)], all_weights[..., j], 1)
        return whole_chunks(F.pad(total[:, rate - 1 :], (0, 0, 0, rate - 1)), rate).sum(2).to(x.dtype)

    yield Kernel(
        f"gather for {count} {kind} states",
        partial(ops.route_gather, grads, all_weights, scales, rate),
        lambda: [gathered(j) for j in range(count)],
        readers + held,
    )
    if rate == 1:
        yield Kernel(
            f"moments of {count} states",
            partial(ops.route_moments, sources, EPS),
            lambda: [torch.var_mean(each.float(), -1, correction=0) for each in sources],
            held,
        )


def kernels(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> Iterator[Kernel]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    tokens, width, layers = sizes
    yield from _route("earlier", layers + 1, 1, sizes, random)
    yield from _route("token", layers, 1, sizes, random)
    yield from _route("concept", layers // 2, CHUNK, sizes, random)

    x = random(1, tokens, width)
    pooled, grad = random(1, tokens // CHUNK, width), random(1, tokens // CHUNK, width)
    rstd = random(1, tokens // CHUNK, 1).float()

    def pool_backward() -> Tensor:
        centred = grad - grad.mean(-1, keepdim=True) - pooled * (grad * pooled).mean(-1, keepdim=True)
        return (centred * rstd / CHUNK).to(dtype).repeat_interleave(CHUNK, 1)

    yield Kernel("pooling", lambda: _pool_norm(x, CHUNK, EPS), lambda: pool_norm_definition(x, CHUNK, EPS), 1.25)
    yield Kernel(
        "pooling, backward", lambda: _pool_norm_backward(grad, pooled, rstd, CHUNK, tokens), pool_backward, 1.5
    )

    codebooks = random(max(width // 128, 1), 128, min(width, 128))

    def search() -> Tensor:
        segments = pooled[0].unflatten(1, (len(codebooks), -1)).transpose(0, 1)
        codes = (codebooks.float().square().sum(-1)[:, None] - 2 * segments @ codebooks.mT).argmin(-1)
        return (codebooks.take_along_dim(codes[..., None], 1).float() - segments).square().sum(-1)

    yield Kernel("nearest code", lambda: nearest_codes(pooled, codebooks), search, 1 / CHUNK)


def _replayable(work: Work, device: torch.device) -> Work:
    """The small kernels are over sooner than Python can launch them, so a GPU replays a recording."""
    if device.type != "cuda":
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


class Speed(NamedTuple):
    name: str
    seconds: float
    #: Bytes that must move, over time, as a share of what a large copy reaches.
    of_copy: float
    #: How many times faster than compiled PyTorch; None where that was not timed.
    gain: float | None


@torch.no_grad()
def speeds(sizes: Sizes, compile_if: Callable[[str], bool] = lambda _: True) -> Iterator[Speed]:
    device, dtype = this_device()
    source = torch.ones(sizes.layers, sizes.tokens, sizes.width, device=device, dtype=dtype)
    target = torch.empty_like(source)
    for kernel in kernels(sizes, device, dtype):
        rivals = {"copy": lambda: target.copy_(source), "fused": kernel.fused}
        if compile_if(kernel.name):
            rivals["compiled"] = torch.compile(kernel.plain, dynamic=False)
        times = seconds({name: _replayable(work, device) for name, work in rivals.items()}, device, 7, repeats=10)
        of_copy = kernel.states / times["fused"] / (2 * sizes.layers / times["copy"])
        gain = times["compiled"] / times["fused"] if "compiled" in times else None
        yield Speed(kernel.name, times["fused"], of_copy, gain)


def main() -> None:
    device, _ = this_device()
    sizes = RELEASED if device.type == "cuda" else LAPTOP
    rows = [
        [each.name, f"{each.seconds * 1e3:.3f}", f"{each.of_copy:.0%}", f"{each.gain:.2f}x"] for each in speeds(sizes)
    ]
    title = f"Kernels at {sizes.tokens} tokens of width {sizes.width} on {device_name(device)}"
    show(title, ("kernel", "ms", "of a copy's bandwidth", "speed over compiled PyTorch"), rows)


if __name__ == "__main__":
    main()
