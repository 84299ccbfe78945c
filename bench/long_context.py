"""What context parallelism saves, what masks cost, and what packing pairs gains: `python bench/long_context.py`.

It fails if a rank's saved activations or the masks' time miss their targets.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import contenders
import numpy as np
import torch
import torch.distributed as dist
from measure import device_name, saved_bytes, seconds, show, this_device
from torch.testing._internal.distributed.fake_pg import FakeStore

from ncp.data.dataset import Batch
from ncp.data.packing import pack_windows
from ncp.model import ModelConfig
from ncp.model.context_parallel import Piece
from ncp.train.config import LossConfig
from ncp.train.distributed.hardware import keep_freed_memory
from ncp.train.micro_batches import packed, split, trimmed
from ncp.train.objective import LanguageModelling, Sequences

#: The most that a rank may save, over one rank's divided by the degree, and that masks may take, over no masks.
MEMORY_TARGET, TIME_TARGET = 1.15, 1.05
ON_CPU = ModelConfig(2048, 256, 8, 688, 4, 2, 4, segments=4, codes=32, window=512)
ON_GPU = ModelConfig(100_278, 1024, 8, 2816, 8, 4, 8, segments=8)


class Passes:
    """Forward and backward passes as training makes them, from a batch on the host."""

    def __init__(self, config: ModelConfig, compiled: bool) -> None:
        self.device, dtype = this_device()
        self.model = contenders.ours(config, torch.zeros(1, 8, device=self.device).long(), dtype, compiled).model
        self.objective, self.chunk = LanguageModelling(config, LossConfig()), config.chunk

    def parts(self, batch: Batch, micro_batches: int = 1, piece: Piece | None = None) -> list[Sequences]:
        rows = len(batch.tokens) // micro_batches
        return split(batch, micro_batches, rows, self.objective, piece, self.chunk).micro_batches

    def loss(self, part: Sequences) -> torch.Tensor:
        return self.objective(self.model, part.to(self.device), [1e4] * len(self.objective.names)).loss

    def step(self, parts: Callable[[], list[Sequences]]) -> None:
        for part in parts():
            self.loss(part).backward()
        self.model.zero_grad()

    def on_windows(self, windows: np.ndarray, masks: bool, piece: Piece | None = None) -> list[Sequences]:
        tokens, real = pack_windows(windows, 0, self.chunk) if masks else (windows, None)
        return self.parts(Batch(tokens, tokens[:, 0], real=real), 1, piece)


def documents(rows: int, length: int, mean: float) -> np.ndarray:
    chance = np.random.default_rng(0)
    return chance.integers(1, 2048, (rows, length)) * (chance.random((rows, length)) >= 1 / mean)


def activations(config: ModelConfig, length: int, compiled: bool) -> bool:
    """As the first of some ranks whose collectives move nothing, which changes no size."""
    passes, windows, saved = Passes(config, compiled), documents(1, length, 1000), {}
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    for degree in 1, 2, 4, 8:
        piece = Piece(0, degree, dist.new_group(list(range(degree))).group_name) if degree > 1 else None
        (part,) = passes.on_windows(windows, True, piece)
        saved[degree] = saved_bytes(partial(passes.loss, part), passes.model.parameters())
    dist.destroy_process_group()
    ratios = {degree: size * degree / saved[1] for degree, size in saved.items()}
    rows = [[str(degree), f"{saved[degree] / 2**20:,.0f}", f"{ratio:.3f}x"] for degree, ratio in ratios.items()]
    show(f"Saved of {length:,} tokens (target: {MEMORY_TARGET}x)", ("degree", "MiB a rank", "over 1 / degree"), rows)
    return max(ratios.values()) <= MEMORY_TARGET


def masks(config: ModelConfig, rows: int, length: int, compiled: bool, rounds: int) -> bool:
    passes = Passes(config, compiled)
    texts = {f"documents of {mean} tokens": documents(rows, length, mean) for mean in (10, 100, 1000)}
    texts["one document a row"] = whole = documents(rows, length, np.inf)
    rivals = {"no masks": partial(passes.on_windows, whole, False)}
    rivals |= {name: partial(passes.on_windows, windows, True) for name, windows in texts.items()}
    times = seconds({name: partial(passes.step, each) for name, each in rivals.items()}, passes.device, rounds)
    table = [[name, f"{each * 1e3:,.0f}", f"{each / times['no masks']:.3f}x"] for name, each in times.items()]
    show(f"{rows} x {length:,} tokens (target on a CPU: {TIME_TARGET}x)", ("", "ms", "over no masks"), table)
    return passes.device.type != "cpu" or max(times.values()) <= TIME_TARGET * times["no masks"]


def pairs(config: ModelConfig, rows: int, length: int, compiled: bool, rounds: int) -> None:
    passes, chance = Passes(config, compiled), np.random.default_rng(0)
    ends = chance.lognormal(np.log(length / 6), 0.7, rows).clip(8, length).astype(np.int64)
    batch = Batch(documents(rows, length, np.inf), ends * 0, np.stack([ends // 2, ends], 1)).longest_first()

    most = rows // 2 * length if compiled else None

    def parts(packs: bool) -> list[Sequences]:
        padded = [trimmed(each, config.chunk) for each in passes.parts(batch, 2)]
        return [packed(each, config.chunk, most) for each in padded] if packs else padded

    rivals = {"padded": partial(parts, False), "packed": partial(parts, True)}
    times = seconds({name: partial(passes.step, each) for name, each in rivals.items()}, passes.device, rounds)
    table = [
        [name, f"{sum(part.tokens.numel() for part in each()):,}", f"{times[name] * 1e3:,.0f}"]
        for name, each in rivals.items()
    ]
    show(f"{rows} pairs of {ends.sum():,} tokens in all", ("", "positions", "ms"), table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=["eager", "compiled"])
    options, (device, _) = parser.parse_args(), this_device()
    print(device_name(device))
    keep_freed_memory()
    config, scale, met = (ON_GPU, 8, []) if device.type == "cuda" else (ON_CPU, 1, [])
    for mode in [options.only] if options.only else ["eager", "compiled"]:
        print(f"\n{mode.capitalize()}")
        compiled = mode == "compiled"
        met.append(activations(config, 4096 * scale, compiled))
        met.append(masks(config, 1, 2048 * scale, compiled, options.rounds))
        met.append(masks(replace(config, window=None), 8, 256 * scale, compiled, options.rounds))
        pairs(replace(config, window=None), 16, 512 * scale, compiled, options.rounds)
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()
