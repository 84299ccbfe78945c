"""Ranks to which something happens. New processes must be able to import it."""

import multiprocessing
import os
import resource
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import runs  # noqa: F401  (which has the fork server load PyTorch once)
import torch
import torch.distributed as dist

from ncp.model.storage.checkpoint import Checkpoint, Damaged, checkpoints_in
from ncp.train import folder
from ncp.train.distributed.watchdog import WRITER_THREAD
from ncp.train.loop import train


def sound_steps(run_dir):
    """The steps of the checkpoints, with None for any that is not whole."""
    steps = []
    for step, path in checkpoints_in(Path(run_dir, "checkpoints")).items():
        try:
            stored = Checkpoint(path)
            stored.verify(stored.files(with_optimizer=True))
            steps.append(step)
        except Damaged:
            steps.append(None)
    return steps


def train_and_look_before_each_file_operation(recipe):
    """Returns what a kill would have left, at every operation of every save."""
    seen, looking = [], threading.Lock()

    def look(event, _):
        is_saving = threading.current_thread().name.startswith(WRITER_THREAD)
        if is_saving and event.startswith(("open", "os.", "shutil.")) and not looking.locked():
            with looking:
                seen.append(sound_steps(recipe.run.dir))

    sys.addaudithook(look)
    train(recipe)
    return seen


def train_with_small_files_on_one_rank(recipe, rank, most_bytes):
    if int(os.environ["RANK"]) == rank:
        sys.stdout = sys.stderr = None  # they are files too
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    train(recipe)


def train_with_a_disk_for_each_rank(recipe):
    folder.VISIBLE_SECONDS = 0.3
    train(replace(recipe, run=replace(recipe.run, dir=f"{recipe.run.dir}/{os.environ['RANK']}")))


def _train_as(environment, recipe):
    os.environ.update(environment)
    torch.set_num_threads(1)
    train(recipe)


@contextmanager
def running_ranks(world, recipe):
    """Yields the processes of a run that is under way, and kills what is left of them."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    environments = [shared | {"RANK": str(rank), "WORLD_SIZE": str(world)} for rank in range(world)]
    start = multiprocessing.get_context("forkserver").Process
    processes = [start(target=_train_as, args=(each, recipe)) for each in environments]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()
