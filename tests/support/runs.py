"""Training runs for tests, in this process or on several ranks."""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from ncp.launch.recipe import load_recipe
from ncp.model.storage.checkpoint import Checkpoint, checkpoints_in
from ncp.train.loop import train

VOCAB = 67
#: Few rows divide evenly among 2 or 3 ranks.
SMALL_RUN = {
    "model.vocab_size": VOCAB,
    "model.width": 20,
    "model.heads": 2,
    "model.ffn_width": 35,
    "model.segments": 2,
    "model.codes": 7,
    "model.window": 6,
    "data.dtype": "uint16",
    "data.seq_len": 18,
    "data.held_out.windows": 7,
    "train.steps": 6,
    "train.batch_size": 5,
    "optim.warmup_steps": 2,
    "optim.clip": 0.3,
    "log.validate_every": 3,
    "log.attention_every": None,
}


def write_shards(folder, tokens=9000, seed=0):
    """Each token is most often a function of the one before, so there is something to learn."""
    folder.mkdir(parents=True, exist_ok=True)
    chance = np.random.default_rng(seed)
    for part in range(2):
        ids = np.cumsum(chance.choice([1, 2, 5], tokens // 2, p=[0.8, 0.1, 0.1])) % (VOCAB - 1) + 1
        ids.astype("<u2").tofile(folder / f"part-{part}.npy")
    return folder


def overrides(shards, run_dir, changes=None):
    is_branch = "train.init_from" in (changes or {})  # which takes its parent's architecture
    small = {key: value for key, value in SMALL_RUN.items() if not (is_branch and key.startswith("model."))}
    settings = small | {"data.paths": shards, "run.dir": run_dir} | (changes or {})
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


def small_recipe(shards, run_dir, changes=None):
    return load_recipe("tiny", overrides(shards, run_dir, changes))


def run(shards, run_dir, changes=None, ranks=None):
    """Trains in this process, or with `ranks` in that many new ones. Returns the run folder."""
    recipe = small_recipe(shards, run_dir, changes)
    train(recipe) if ranks is None else on_ranks(ranks, train, recipe)
    return Path(run_dir)


def rows(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def results(run_dir):
    """The rows without what depends on the clock."""
    timed = ("tokens_per_s", "mfu", "seconds")
    return [{key: value for key, value in row.items() if key not in timed} for row in rows(run_dir)]


def saved_steps(run_dir):
    return list(checkpoints_in(Path(run_dir) / "checkpoints"))


def saved_state(run_dir, step=None):
    """Every weight and optimiser tensor of a checkpoint, whole."""
    saved = checkpoints_in(Path(run_dir) / "checkpoints")
    stored = Checkpoint(saved[step or max(saved)])
    return {
        name: stored.rows(name, shape, 0, shape[0], kind)
        for kind, shapes in stored.manifest.shapes.items()
        for name, shape in shapes.items()
    }


def assert_same_run(first, second):
    torch.testing.assert_close(saved_state(first), saved_state(second), atol=0, rtol=0)
    assert results(first) == results(second)


def ncp(*arguments, check=True, **options):
    """Runs the command line in a new process."""
    command = [sys.executable, "-m", "ncp.launch", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["ncp.train.loop", "ncp.launch.recipe", "torch._dynamo"])


def _rank_main(environment, pipe, call):
    function, arguments = pickle.loads(call)
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        pipe.send_bytes(pickle.dumps((function(*arguments), None)))
    except BaseException as error:
        error.add_note(traceback.format_exc())
        pipe.send_bytes(pickle.dumps((None, error)))


def on_ranks(world, function, *arguments):
    """Calls an importable function in `world` new processes, set up as torchrun would, and returns the results."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    # Plain pickle copies tensors, where multiprocessing would share them by file handle.
    call, started = pickle.dumps((function, arguments)), []
    for rank in range(world):
        environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world)}
        ours, theirs = _PROCESSES.Pipe()
        process = _PROCESSES.Process(target=_rank_main, args=(environment, theirs, call))
        process.start()
        theirs.close()
        started.append((process, ours))
    try:
        outcomes = []
        for _, pipe in started:
            assert pipe.poll(240), "a rank hung"
            outcomes.append(pipe.recv())
    finally:
        for process, _ in started:
            process.kill()
            process.join()
    for _, error in outcomes:
        if error is not None:
            raise error
    return [result for result, _ in outcomes]
