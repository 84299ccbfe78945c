"""`train` inside someone's program, and on a machine that is too small."""

import gc
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from callers import train_in_own_process_group
from runs import assert_same_run, on_ranks, run, small_recipe

from ncp.errors import InputError
from ncp.train.trainer import Trainer

SHORT = {"train.steps": 2}


@pytest.fixture(scope="module")
def reference(shards, tmp_path_factory):
    return run(shards, tmp_path_factory.mktemp("reference"), SHORT)


def process_state():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)]
    limit, generator = resource.getrlimit(resource.RLIMIT_NOFILE), torch.get_rng_state().tolist()
    return handlers, limit, generator, sys.excepthook, dict(os.environ), gc.isenabled(), torch.is_grad_enabled()


def test_the_process_is_left_as_it_was(shards, reference, tmp_path):
    with torch.no_grad():
        before = process_state()
        assert_same_run(run(shards, tmp_path, SHORT), reference)
        assert process_state() == before and not torch.distributed.is_initialized()


def test_training_works_off_the_main_thread(shards, reference, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert_same_run(pool.submit(run, shards, tmp_path, SHORT).result(), reference)


def test_the_programs_process_group_stays_open(shards, reference, tmp_path):
    recipe = small_recipe(shards, tmp_path / "run", SHORT)
    assert train_in_own_process_group([recipe], tmp_path / "rendezvous") == (1, 1)
    assert_same_run(tmp_path / "run", reference)


@pytest.mark.slow
def test_the_ranks_of_the_programs_process_group_train_one_run_after_another(shards, tmp_path):
    recipes = [small_recipe(shards, tmp_path / name, SHORT | {"train.shard_size": 1}) for name in "ab"]
    assert on_ranks(2, train_in_own_process_group, recipes, tmp_path / "rendezvous") == [(2, 1), (2, 1)]
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_a_batch_that_is_too_large_for_a_cpu_gets_a_message(shards, tmp_path, monkeypatch, allocate):
    monkeypatch.setattr(Trainer, "train_on", lambda *_: allocate(2**58))
    with pytest.raises(InputError, match=r"out of memory.*train\.micro_batch_size"):
        run(shards, tmp_path)


def test_a_model_that_is_too_large_for_a_cpu_is_refused_before_it_is_allocated(shards, tmp_path):
    with pytest.raises(InputError, match=r"out of memory.*ncp plan"):
        run(shards, tmp_path, {"model.width": 2**15, "model.heads": 256, "model.ffn_width": 2**20})
