"""The short training runs of `gpu_check.py`. Run as a script, it is one rank of such a run."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from measure import this_device

from ncp.data.config import DataConfig, HeldOutConfig
from ncp.model import Cache, ModelConfig, generate, load_drafter, load_model, speculate
from ncp.model.drafter.config import DraftConfig
from ncp.train.adapt_config import AdaptConfig
from ncp.train.config import LogConfig, OptimConfig, RunConfig, TrainConfig
from ncp.train.distributed.float8 import CAPABILITY
from ncp.train.loop import train
from ncp.train.recipe import TrainRecipe
from ncp.train.trainer import Trainer

#: What is checked, and a function that gives the result and the verdict.
Check = tuple[str, Callable[[], tuple[str, str]]]

DEVICE, DTYPE = this_device()
HEAD_SIZE, LENGTH, STEPS = (128, 256, 40) if DEVICE.type == "cuda" else (16, 32, 20)
#: A vocabulary that needs padding, and windowed and full layers in every stack.
MODEL = ModelConfig(
    211, 2 * HEAD_SIZE, 2, 5 * HEAD_SIZE, 2, 2, 2, segments=2, codes=32, window=LENGTH // 6, full_attention_every=2
)


def verdict(passed: bool) -> str:
    return "ok" if passed else "FAILED"


def _write_shard(scratch: Path) -> None:
    """Each token is most often a function of the one before, so there is something to learn."""
    strides = np.random.default_rng(0).choice([1, 2, 5], 200_000, p=[0.8, 0.1, 0.1])
    (strides.cumsum() % MODEL.vocab).astype("<u2").tofile(scratch / "tokens.npy")


def _recipe(scratch: Path, name: str, **settings: Any) -> TrainRecipe:
    return TrainRecipe(
        run=RunConfig(name, str(scratch / name)),
        model=MODEL,
        data=DataConfig(
            [str(scratch / "tokens.npy")], dtype="uint16", seq_len=LENGTH, held_out=HeldOutConfig(windows=8)
        ),
        train=replace(TrainConfig(steps=STEPS, batch_size=8, micro_batch_size=4, compile=False), **settings),
        optim=OptimConfig(lr=0.16 / HEAD_SIZE, warmup_steps=4),
        log=LogConfig(every=1, attention_every=STEPS),
    )


def _losses(recipe: TrainRecipe) -> np.ndarray:
    lines = Path(str(recipe.run.dir), "metrics.jsonl").read_text().splitlines()
    return np.array([json.loads(line)["loss/total"] for line in lines])


def _falls(recipe: TrainRecipe) -> tuple[str, str]:
    train(recipe)
    losses = _losses(recipe)
    return f"loss {losses[0]:.2f} to {losses[-1]:.2f}", verdict(losses[-1] < 0.9 * losses[0])


def _agree(recipe: TrainRecipe, reference: TrainRecipe, tolerance: float) -> tuple[str, str]:
    train(recipe)
    losses = _losses(recipe)
    gap = np.abs(losses / _losses(reference)[: len(losses)] - 1).max()
    complete = len(losses) == (recipe.train.stop_at or recipe.train.steps)
    return f"losses within {gap:.0e} over {len(losses)} steps", verdict(complete and gap <= tolerance)


def _never_waits(recipe: TrainRecipe) -> tuple[str, str]:
    if DEVICE.type != "cuda":
        return "needs a GPU", "skipped"
    train_on = Trainer.train_on

    def watched(trainer: Trainer, *arguments: Any) -> Any:
        torch.cuda.set_sync_debug_mode("error" if trainer.step else "default")
        try:
            return train_on(trainer, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with patch.object(Trainer, "train_on", watched):
        return f"none in {train(recipe) - 1} steps", "ok"


def training(scratch: Path) -> Iterator[Check]:
    _write_shard(scratch)
    fast = partial(_recipe, scratch, precision="bf16", compile=True)
    whole = fast("whole")

    def resumed() -> tuple[str, str]:
        train(fast("paused", stop_at=STEPS // 2))
        return _agree(fast("paused"), whole, 0.02)

    yield "bf16, compiled", partial(_falls, whole)
    yield "paused and resumed", resumed
    yield "against float32, eager", partial(_agree, _recipe(scratch, "exact", precision="float32"), whole, 0.05)
    yield "waits for the GPU within a step", partial(_never_waits, fast("watched", stop_at=4))
    yield "without FSDP", partial(_agree, fast("unsharded", reshard=False), whole, 0.02)


def recomputation(scratch: Path, kind: str) -> Iterator[Check]:
    _write_shard(scratch)
    short = partial(_recipe, scratch, precision="bf16", stop_at=4)
    train(reference := short("eager", kernels="torch"))
    yield (
        "compiled, against train.kernels=torch",
        partial(_agree, short(kind, recompute=kind, compile=True), reference, 0.02),
    )


def _masked(recipe: TrainRecipe) -> TrainRecipe:
    return replace(recipe, data=replace(recipe.data, mask_documents=True, eos_id=0))


def long_context(scratch: Path) -> Iterator[Check]:
    _write_shard(scratch)
    short = partial(_recipe, scratch, precision="bf16", stop_at=4)
    train(reference := _masked(short("exact", precision="float32")))
    masked = _masked(short("masked", compile=DEVICE.type == "cuda"))

    def float8() -> tuple[str, str]:
        if find_spec("torchao") is None or (DEVICE.type == "cuda" and torch.cuda.get_device_capability() < CAPABILITY):
            return "needs torchao, and Ada or Hopper", "skipped"
        return _agree(_masked(short("float8", compile=masked.train.compile, float8=True)), reference, 0.05)

    yield "document masks, against float32", partial(_agree, masked, reference, 0.02)
    yield "waits for the GPU with masks", partial(_never_waits, replace(masked, run=short("watched").run))
    yield "float8, against float32", float8


def tasks(scratch: Path) -> Iterator[Check]:
    _write_shard(scratch)
    base, prompts = scratch / "base", [[5, 6, 7], [*range(LENGTH // 2)]]

    @torch.no_grad()
    def cached() -> tuple[str, str]:
        model, tokens, cache = (
            load_model(base, DEVICE, DTYPE),
            torch.arange(LENGTH, device=DEVICE)[None] % MODEL.vocab,
            Cache(1),
        )
        parts = [model.extend(cache, part) for part in tokens.split([LENGTH - 9, 1, 1, 6, 1], 1)]
        found, expected = model.head(torch.cat(parts, 1)).float(), model(tokens).logits.float()
        error = ((found - expected).norm() / expected.norm()).item()
        return f"logits within {error:.0e}", verdict(error < 0.03)

    def drafted() -> tuple[str, str]:
        draft = DraftConfig(layers=1, block=4, anchors=16)
        train(replace(_recipe(scratch, "draft", init_from=str(base)), draft=draft))
        model, drafter = load_model(base, DEVICE), load_drafter(scratch / "draft", base, DEVICE)
        same = speculate(model, drafter, prompts, LENGTH) == generate(model, prompts, LENGTH)
        return "the target's tokens" if same else "other tokens than the target's", verdict(same)

    def adapted() -> tuple[str, str]:
        train(replace(_recipe(scratch, "vq", init_from=str(base), steps=5), adapt=AdaptConfig("vq")))
        before, after = (load_model(each).state_dict() for each in (base, scratch / "vq"))
        changed = sum(not torch.equal(before[name], after[name]) for name in before)
        return f"{changed} of {len(before)} tensors changed", verdict(changed == 3)

    yield "eager training", partial(_falls, _recipe(scratch, "base"))
    yield "cached decoding", cached
    yield "a drafter, trained and used", drafted
    yield "vq adaptation", adapted


def _on_ranks(scratch: Path, name: str, **settings: Any) -> TrainRecipe:
    return _recipe(scratch, name, precision="float32", steps=6, **settings)


def ranks(scratch: Path) -> Iterator[Check]:
    world = torch.cuda.device_count() if DEVICE.type == "cuda" else 2
    if world == 1:
        yield "sharded Muon and checkpoints", lambda: ("needs several GPUs", "skipped")
        return
    _write_shard(scratch)
    alone = _on_ranks(scratch, "alone")
    train(alone)

    def shared(shard_size: int, degree: int = 1) -> tuple[str, str]:
        """Half of the run on all ranks, and the rest from its checkpoint on one."""
        name = f"shards-{shard_size}-{degree}"
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={world}"]
        with subprocess.Popen([*torchrun, __file__, str(scratch), name, str(shard_size), str(degree)]) as job:
            try:
                if job.wait():
                    raise subprocess.CalledProcessError(job.returncode, "torchrun")
            finally:
                job.terminate()
        result, losses_agree = _agree(_on_ranks(scratch, name), alone, 1e-3)
        ours, theirs = (
            torch.nn.utils.parameters_to_vector(load_model(scratch / each).parameters()) for each in (name, "alone")
        )
        gap = ((ours - theirs).norm() / theirs.norm()).item()
        return f"{result}, weights within {gap:.0e}", verdict(losses_agree == "ok" and gap < 1e-3)

    for size in [world, *([2] if world > 2 and world % 2 == 0 else [])]:
        yield f"{world // size} x {size} ranks, resumed on one, against one", partial(shared, size)
    if world % 2 == 0:
        yield "the same, with each row on 2 ranks", partial(shared, world, 2)


if __name__ == "__main__":
    layout = {"shard_size": int(sys.argv[3]), "context_parallel": int(sys.argv[4])}
    train(_on_ranks(Path(sys.argv[1]), sys.argv[2], stop_at=3, **layout))
