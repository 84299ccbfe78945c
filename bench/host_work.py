"""Launches and host time of a training step at 190M, on the null GPU: `make bench-host [BEFORE=COMMIT]`.

The null GPU runs no kernel, so the whole time of a step there is the host's. Other work on the machine only adds
to it, so the fastest step counts.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests/cuda"))
STEPS, ROUNDS = 24, 2
#: The clock, and the launches so far.
Look = Callable[[], tuple[float, int]]


def _olmo_core(look: Look) -> list[tuple[float, int]]:
    """Its model as its train module prepares it, with fused AdamW, and with none of its trainer's bookkeeping."""
    import torch
    from contenders import Z_WEIGHT, olmo_core_model
    from train_speed import NCP_190M, plain

    from ncp.train.distributed.ranks import join_ranks

    with join_ranks() as ranks:
        tokens = torch.zeros(16, 2048, dtype=torch.int64, device=ranks.device)
        model = olmo_core_model(plain(NCP_190M).model, tokens)
        model.apply_compile()
        model.apply_fsdp(ranks.mesh["shard"], param_dtype=torch.bfloat16)
        model.to_empty(device=ranks.device)
        optimizer, seen = torch.optim.AdamW(model.parameters(), fused=True), []
        for _ in range(STEPS):
            seen.append(look())
            for _ in range(2):
                model(tokens, labels=tokens, z_loss_multiplier=Z_WEIGHT, return_logits=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
    return seen


def one_step(name: str, world: int) -> tuple[float, float]:
    """Seconds and launches, on the first of `world` ranks that each have two micro-batches."""
    import null_gpu
    from train_speed import NCP_190M, before_each_step, changed, plain

    null_gpu.fake_group(world)
    recipe = changed(NCP_190M, batch_size=32 * world)
    runs: dict[str, Callable[[Look], list[tuple[float, int]]]] = {
        "NCP": partial(before_each_step, recipe, STEPS),
        "plain": partial(before_each_step, plain(recipe), STEPS),
        "OLMo-core": _olmo_core,
    }
    steps = list(pairwise(runs[name](lambda: (time.perf_counter(), null_gpu.counts()["launches"]))[3:]))
    seconds, launches = (min(end[i] - start[i] for start, end in steps) for i in (0, 1))
    return seconds, launches


def main(before: str | None = None) -> None:
    from measure import show

    with tempfile.TemporaryDirectory() as scratch:
        paths = {"": os.environ.get("PYTHONPATH", "")}
        if before:
            archive = subprocess.check_output(["git", "archive", "--prefix=ncp/", before], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
            Path(scratch, "ncp/__init__.py").touch()  # or the installed package would fill it up
            paths[f" at {before}"] = scratch
        cases = [(name, world, label) for world in (1, 8) for name in ("NCP", "plain") for label in paths]
        cases += [("OLMo-core", world, "") for world in (1, 8)]
        found: dict[tuple[str, int, str], list[list[float]]] = {case: [] for case in cases}
        for name, world, label in cases * ROUNDS:  # in turns, so that a busy machine slows them all
            script = Path(scratch, "ncp/bench/host_work.py") if label else __file__
            command = [sys.executable, str(script), "--one", name, str(world)]
            output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths[label]})
            found[name, world, label].append(json.loads(output.splitlines()[-1]))
    rows = []
    for (name, world, label), rounds in found.items():
        seconds, launches = min(rounds)
        rows.append([name + label, str(world), f"{launches:,.0f}", f"{seconds * 1e3:,.0f}"])
    show("Two micro-batches of 16 x 2,048 tokens, and the optimiser", ("model", "ranks", "launches", "host ms"), rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(one_step(sys.argv[2], int(sys.argv[3]))))
    else:
        main(*sys.argv[1:])
