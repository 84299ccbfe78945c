"""This machine's workers, and how fast they train each size."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
import yaml

from ...errors import InputError
from ...model.config import ModelConfig
from ...model.cost import flops_per_token
from ...train.distributed.node import usable_gpus
from ...train.distributed.signals import stop_requests
from ...train.distributed.tuning import compiling_pays, cpu_can_compile
from ...train.dotted_keys import flat, setting_text
from ...train.folder import RunFolder
from ..local import child_command, reaping
from ..recipe import load_recipe
from .design import ARMS, TOKENS_A_PARAMETER, Size, Speed

#: More would only buy more seeds, where threads buy a larger model.
MOST_CPU_WORKERS = 12
#: FLOP/s of a worker, from which to choose the first size to measure.
GUESS_A_GPU, GUESS_A_THREAD = 1e14, 2e10
#: A measurement lasts until it has this many logged rows after the first, and has trained for this long.
FEWEST_ROWS, FEWEST_SECONDS = 4, 4.0
#: The user's keys that a measurement leaves out, by their beginnings.
UNMEASURED_KEYS = ("eval.", "log.", "data.", "model.vocab_size=")


@dataclass(frozen=True)
class Machine:
    """A worker is one GPU, or some of the CPU's cores. Each trains one run at a time, so none waits for another."""

    description: str
    #: The variables that give a process each worker.
    workers: list[dict[str, str]]
    guessed_flops: float
    has_gpus: bool

    @classmethod
    def here(cls) -> "Machine":
        cores = torch.get_num_threads()
        if count := usable_gpus():
            named = os.environ.get("CUDA_VISIBLE_DEVICES")
            devices = named.split(",")[:count] if named else map(str, range(count))
            threads = {"OMP_NUM_THREADS": str(max(cores // count, 1))}
            workers = [threads | {"CUDA_VISIBLE_DEVICES": device} for device in devices]
            return cls(f"{count} x {torch.cuda.get_device_name(0)}", workers, GUESS_A_GPU, True)
        threads_each = -(-cores // MOST_CPU_WORKERS)
        workers = [{"OMP_NUM_THREADS": str(threads_each)}] * (cores // threads_each)
        name = torch.cpu.get_capabilities().get("cpu_name", "a CPU")
        return cls(
            f"{len(workers)} x {threads_each} thread(s) of {name}", workers, GUESS_A_THREAD * threads_each, False
        )


def step_flops(size: Size, vocab_size: int) -> float:
    model = ModelConfig(vocab_size, **size.settings()["model"])
    return flops_per_token(model, size.seq_len).total * size.tokens_a_step


def compiles_on_cpu(machine: Machine, size: Size, overrides: Sequence[str]) -> bool:
    """Return True if the runs of this size are to be compiled on a CPU.

    It is decided once, for the shortest main run that the size is meant for, so that the measurement, the search and
    the main runs all have the same speed and precision.
    """
    if machine.has_gpus:
        return False
    keys = [f"{key}={setting_text(value)}" for key, value in flat(size.settings()).items()]
    keys += [f"train.steps={-(-TOKENS_A_PARAMETER * size.block_parameters // size.tokens_a_step)}"]
    recipe = load_recipe("ncp-laptop", [*keys, *(each for each in overrides if not each.startswith(UNMEASURED_KEYS))])
    if recipe.train.compile is not None:
        return recipe.train.compile
    return compiling_pays(recipe, int(machine.workers[0]["OMP_NUM_THREADS"])) and cpu_can_compile()


def recipe_text(machine: Machine, size: Size, is_compiled_on_cpu: bool, shards: Sequence[str] = ()) -> str:
    """Return the YAML that all the runs of a size share."""
    settings = size.settings()
    settings["data"]["paths"] = list(shards)
    settings["train"]["compile"] = None if machine.has_gpus else is_compiled_on_cpu and cpu_can_compile()
    return yaml.safe_dump(settings, sort_keys=False)


def measure(machine: Machine, size: Size, vocab_size: int, overrides: Sequence[str]) -> Speed:
    """Trains the NCP model on random tokens, on all workers at once. The other arms are taken to be as slow."""
    with tempfile.TemporaryDirectory(prefix="ncp-speedrun-") as scratch:
        shard, recipe = Path(scratch, "tokens.npy"), Path(scratch, "recipe.yaml")
        np.save(shard, np.random.default_rng(0).integers(vocab_size, size=4 * size.tokens_a_step, dtype=np.uint32))
        recipe.write_text(recipe_text(machine, size, compiles_on_cpu(machine, size, overrides)))
        every = 5 if machine.has_gpus else 2
        keys = [str(recipe), *(each for each in overrides if not each.startswith(UNMEASURED_KEYS))]
        keys += [
            f"data.paths={shard}",
            f"model.vocab_size={vocab_size}",
            "data.held_out.windows=0",
            f"log.every={every}",
        ]
        keys += ["train.steps=100000000", "optim.lr=1e-5"]
        load_recipe(keys[0], keys[1:])
        folders = [RunFolder(Path(scratch, str(number))) for number in range(len(machine.workers))]

        def is_enough() -> bool:
            logs = [each.rows()[1:] for each in folders]
            return all(
                len(rows) >= FEWEST_ROWS and rows[-1]["seconds"] - rows[0]["seconds"] >= FEWEST_SECONDS for rows in logs
            )

        wall = _train_until(machine, keys, folders, Path(scratch, "log"), is_enough)
        logs = [each.rows() for each in folders]
    step = fmean(median(size.tokens_a_step / row["tokens_per_s"] for row in rows[1:]) for rows in logs)
    return Speed(dict.fromkeys(ARMS, step), max(wall - step * max(rows[-1]["step"] for rows in logs), 1.0))


def _train_until(
    machine: Machine, keys: list[str], folders: list[RunFolder], log: Path, is_enough: Callable[[], bool]
) -> float:
    """Returns the seconds from the first start to the last exit."""
    started = time.monotonic()
    running: list[subprocess.Popen[bytes]] = []
    with stop_requests() as stop, reaping(running):
        with log.open("wb") as output:
            for worker, folder in zip(machine.workers, folders, strict=True):
                command = child_command(["train", *keys, f"run.dir={folder.path}"])
                running.append(subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | worker))
        while not is_enough() and not stop.is_set():
            if any(each.poll() is not None for each in running) and not stop.is_set():
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise InputError(f"a short run to measure this machine failed: {last.removeprefix('error: ')}")
            time.sleep(0.2)
        if not stop.is_set():
            for process in running:
                process.send_signal(signal.SIGTERM)
            for process in running:
                process.wait()
        if stop.is_set():  # End as after Ctrl-C, which removes the temporary folder on the way out.
            raise KeyboardInterrupt
        return time.monotonic() - started
