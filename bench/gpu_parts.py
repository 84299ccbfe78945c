"""The parts of `gpu_check.py`. Each yields checks, which give a result and a verdict."""

import json
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import contenders
import gpu_runs
import kernel_speed
import planned_memory
import step_speed
import torch
import train_speed
from gpu_runs import Check, verdict
from measure import device_name, gpu_gib, this_device
from step_speed import Figures, Shape

from ncp.data.config import DataConfig
from ncp.kernels.attention import attention_backend
from ncp.kernels.backend import uses_triton
from ncp.kernels.check import TOLERANCE, Case, Sizes, cases, largest_error
from ncp.train.recipe import TrainRecipe

DEVICE, DTYPE = this_device()
ON_GPU = DEVICE.type == "cuda"
SMALL = replace(step_speed.LAPTOP, model=gpu_runs.MODEL, length=64)
WHOLE = [step_speed.PROTOTYPE, step_speed.RELEASED]
SHAPES = [each.within(gpu_gib()) for each in WHOLE] if ON_GPU else [SMALL]
PEERS = "transformers Olmo3", "OLMo-core"
#: The targets are an H100's.
HAS_TARGETS = ON_GPU and "H100" in device_name(DEVICE)


def _target(reached: bool) -> str:
    return "ok" if reached else "missed" if HAS_TARGETS else "measured"


def kernels() -> Iterator[Check]:
    by = f"Triton {version('triton')}" if uses_triton(DEVICE) else "PyTorch"
    yield "device", lambda: (f"{device_name(DEVICE)}; kernels by {by}", "ok")
    yield "attention back end", lambda: (attention_backend(DEVICE, torch.bfloat16, 128), "ok")
    wide = Sizes(1, 1027, 4096, 4, 16, 32, 128, 100_278, 128) if ON_GPU else Sizes(width=64, chunk=4)
    trials = [(Sizes(), torch.float32), (Sizes(), torch.bfloat16), (wide, torch.bfloat16)]

    def check(variants: tuple[Case, ...]) -> tuple[str, str]:
        errors = [largest_error(case, DEVICE, dtype) for case, (_, dtype) in zip(variants, trials, strict=True)]
        within = all(error <= TOLERANCE[dtype] for error, (_, dtype) in zip(errors, trials, strict=True))
        return "errors {:.0e} in float32, {:.0e} in bf16, {:.0e} when wide".format(*errors), verdict(within)

    for variants in zip(*(cases(sizes) for sizes, _ in trials), strict=True):
        yield variants[0].name, partial(check, variants)


def memory() -> Iterator[Check]:
    def check(name: str) -> tuple[str, str]:
        planned, measured = planned_memory.planned_and_measured(recipes[name])
        close = abs(planned / measured - 1) <= 0.1
        return f"planned {planned / measured:.2f} of {measured / 2**20:,.0f} MiB", "ok" if close else "missed"

    recipes = planned_memory.recipes(*((512, 1024) if ON_GPU else (64, 64)))
    yield "NCP", partial(check, "NCP")


def _warm_shape(index: int) -> Iterator[Check]:
    """Fills the compilers' caches in little memory, with a block of each kind."""
    if ON_GPU:
        shape = SHAPES[index].at_depth(1, 1, 2)
        tokens = torch.zeros(shape.batch, shape.length, dtype=torch.int64, device=DEVICE)
        contenders.ours(replace(shape.model, full_attention_every=2), tokens, DTYPE, compiled=True).step()
    yield from ()


def _recipe() -> TrainRecipe:
    if not ON_GPU:
        return replace(train_speed.SMALL, model=gpu_runs.MODEL, data=DataConfig(seq_len=32))
    return train_speed.changed(train_speed.NCP_190M, micro_batch_size=16 if gpu_gib() > 30 else 8)


def _warm_recipe() -> Iterator[Check]:
    if ON_GPU:
        shallow = replace(_recipe().model, encoder_layers=2, concept_layers=1, decoder_layers=1)
        train_speed.before_each_step(replace(_recipe(), model=shallow), 1, lambda: None)
    yield from ()


def _warm_peers() -> Iterator[Check]:
    if ON_GPU:
        list(step_speed.race(_peers_shape().at_depth(1, 1, 1), ["plain", *PEERS], compiled=True, rounds=1))
    yield from ()


def recipe() -> Iterator[Check]:
    def check() -> tuple[str, str]:
        recipes = _recipe(), train_speed.plain(_recipe())
        times = [train_speed.step_seconds(each) for each in recipes]
        ours, theirs = map(train_speed.figures, recipes, times)
        return f"{times[0] / times[1]:.2f}x; {ours}; plain {theirs}", "measured"

    yield "NCP / plain, whole steps of ncp-190m", check


@cache
def _figures(shape_name: str, name: str) -> Figures | str:
    shape = next(each for each in (*SHAPES, _peers_shape()) if each.name == shape_name)
    return dict(step_speed.race(shape, [name], compiled=True, rounds=5))[name]


def _raced(shape: Shape, name: str, rival: str, most: float) -> tuple[str, str]:
    found = {each: _figures(shape.name, each) for each in (name, rival)}
    ours, theirs = found[name], found[rival]
    if not (isinstance(ours, Figures) and isinstance(theirs, Figures)):
        reasons = [f"{each}: {why}" for each, why in found.items() if isinstance(why, str)]
        return "; ".join(reasons), "FAILED" if isinstance(ours, str) else "skipped"
    ratio = ours.seconds / theirs.seconds
    figures = f"{ours.seconds * 1e3:,.0f} ms, {ours.tokens_per_s:,.0f} tokens/s, MFU {ours.mfu:.0%}"
    sizes = f"peak {ours.peak / 2**30:.1f} GiB, saved {ours.saved / theirs.saved:.2f}x"
    reached = ratio <= most and (shape is not step_speed.RELEASED or ours.mfu >= 0.5)
    return f"{ratio:.2f}x (target {most:.2f}x); {figures}, {sizes}", _target(reached)


def step() -> Iterator[Check]:
    for shape in SHAPES:
        name = shape.name if shape in WHOLE else shape.describe()
        yield f"NCP / plain, {name}", partial(_raced, shape, "NCP", "plain", shape.target)


def _peers_shape() -> Shape:
    """A size that they all fit."""
    return replace(SHAPES[0], name="peers", batch=max(SHAPES[0].batch // 4, 1))


def peers() -> Iterator[Check]:
    for rival in PEERS:
        yield f"plain / {rival}", partial(_raced, _peers_shape(), "plain", rival, 1.0)


def kernel_speeds() -> Iterator[Check]:
    sizes = kernel_speed.RELEASED if ON_GPU else kernel_speed.Sizes(64, 128, 2)
    for each in kernel_speed.speeds(sizes, compile_if=lambda name: name == "nearest code"):
        if each.gain is None:
            result = f"{each.of_copy:.0%} of a copy (target 80%)", _target(each.of_copy >= 0.8)
        else:
            result = f"{each.gain:.1f}x compiled PyTorch (target 2x)", _target(each.gain >= 2)
        yield each.name, partial(tuple, result)  # type: ignore[misc]


def main(part: str, rows_file: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, open(rows_file, "a", buffering=1) as rows:
        parts: dict[str, Callable[[], Iterator[Check]]] = {
            "kernels": kernels,
            "training": partial(gpu_runs.training, Path(scratch)),
            "selective": partial(gpu_runs.recomputation, Path(scratch), "selective"),
            "full": partial(gpu_runs.recomputation, Path(scratch), "full"),
            "long-context": partial(gpu_runs.long_context, Path(scratch)),
            "tasks": partial(gpu_runs.tasks, Path(scratch)),
            "ranks": partial(gpu_runs.ranks, Path(scratch)),
            "memory": memory,
            "warm-prototype": partial(_warm_shape, 0),
            "warm-8.9b": partial(_warm_shape, 1),
            "warm-190m": _warm_recipe,
            "warm-peers": _warm_peers,
            "190m": recipe,
            "step": step,
            "kernel-speed": kernel_speeds,
            "peers": peers,
        }
        for what, check in parts[part]():
            try:
                result = check()
            except Exception as error:
                traceback.print_exc()
                result = repr(error)[:100], "FAILED"
            print(json.dumps([what, *result]), file=rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
