"""Whole steps of the real training loop, with data and optimiser: `python bench/train_speed.py`.

A GPU times ncp-190m against a plain model. A CPU times small models in each precision, compiled and not.
"""

import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from contenders import plain_of
from measure import device_name, show, this_device

from ncp.data.config import DataConfig, HeldOutConfig
from ncp.model import ModelConfig
from ncp.model.cost import flops_per_token
from ncp.train.config import LogConfig, RunConfig, TrainConfig
from ncp.train.distributed import hardware
from ncp.train.loop import train
from ncp.train.recipe import TrainRecipe
from ncp.train.trainer import Trainer

T = TypeVar("T")
#: The model of configs/ncp-190m.yaml, written out so that the benchmark needs no more than PyTorch.
NCP_190M = TrainRecipe(
    model=ModelConfig(100_278, 768, 12, 3072, 6, 4, 6, segments=6),
    data=DataConfig(seq_len=2048),
    train=TrainConfig(batch_size=32, micro_batch_size=16, reshard=False),
)
CPU_WIDTHS = (64, 128, 256)
SMALL = TrainRecipe(
    model=ModelConfig(2048, 256, 4, 688, 4, 2, 4, segments=4, codes=32),
    data=DataConfig(seq_len=256),
    train=TrainConfig(batch_size=8),
)


def changed(recipe: TrainRecipe, **settings: Any) -> TrainRecipe:
    return replace(recipe, train=replace(recipe.train, **settings))


def plain(recipe: TrainRecipe) -> TrainRecipe:
    return replace(recipe, model=plain_of(recipe.model))


def before_each_step(recipe: TrainRecipe, steps: int, look: Callable[[], T], document_tokens: float = 1000) -> list[T]:
    """Trains on random documents of that mean length, and saves nothing. Only the last step logs."""
    seen, train_on = [], Trainer.train_on

    def watched(*arguments: Any) -> Any:
        seen.append(look())
        return train_on(*arguments)

    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(StringIO()):
        shard, length = Path(scratch, "tokens.npy"), recipe.data.seq_len
        chance = np.random.default_rng(0)
        tokens = chance.integers(recipe.model.vocab, size=256 * length, dtype="<u4")
        tokens[chance.random(len(tokens)) < 1 / document_tokens] = 0
        tokens.tofile(shard)
        data = DataConfig([str(shard)], dtype="uint32", seq_len=length, held_out=HeldOutConfig(windows=0))
        data = replace(data, mask_documents=recipe.data.mask_documents, eos_id=0)
        log = LogConfig(every=steps, validate_every=None, attention_every=None)
        recipe = replace(changed(recipe, steps=steps), run=RunConfig("timed", f"{scratch}/run"), data=data, log=log)
        with patch.object(Trainer, "train_on", watched), patch.object(Trainer, "save"):
            train(recipe)
    gc.collect()
    torch.cuda.empty_cache()
    return seen


def step_seconds(recipe: TrainRecipe, steps: int = 12) -> float:
    """A CPU's fastest step, as other programs only add to it. A GPU marks the times itself, and its median counts."""
    if not torch.cuda.is_available():
        times = before_each_step(recipe, steps, time.perf_counter)[2:]
        return min(end - start for start, end in pairwise(times))
    marks = before_each_step(recipe, steps, lambda: torch.cuda.current_stream().record_event(torch.cuda.Event(True)))
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks[2:])) / 1e3


def figures(recipe: TrainRecipe, seconds: float) -> str:
    speed = recipe.tokens_a_step / seconds
    mfu = speed * flops_per_token(recipe.model, recipe.data.seq_len).total / hardware.peak_flops(*this_device())
    return f"{seconds * 1e3:,.0f} ms, {speed:,.0f} tokens/s, MFU {mfu:.0%}"


def _settings_on_a_cpu(recipe: TrainRecipe) -> dict[str, TrainRecipe]:
    precisions = ["float32", "bf16"] if hardware.cpu_has_bf16() else ["float32"]
    return {
        precision + ", compiled" * compiled: changed(recipe, precision=precision, compile=compiled)
        for precision in precisions
        for compiled in (False, True)
    }


def compare(title: str, recipes: dict[str, TrainRecipe]) -> None:
    rounds = [{name: step_seconds(recipe) for name, recipe in recipes.items()} for _ in range(2)]
    times = {name: min(each[name] for each in rounds) for name in recipes}
    first = next(iter(times.values()))
    rows = [[name, figures(recipes[name], each), f"{each / first:.2f}x"] for name, each in times.items()]
    show(title, ("", "speed", "time over the first row's"), rows)


def main() -> None:
    device, _ = this_device()
    if device.type == "cuda":
        compare(f"A whole step on {device_name(device)}", {"plain": plain(NCP_190M), "NCP": NCP_190M})
        return
    for width in CPU_WIDTHS:
        model = ModelConfig(2048, width, width // 32, width // 3 * 8, 2, 1, 2, segments=4, codes=32, window=None)
        compare(
            f"A whole step at width {width} on {device_name(device)}", _settings_on_a_cpu(replace(SMALL, model=model))
        )


if __name__ == "__main__":
    main()
