import os

import pytest
import torch
import workers
from runs import on_ranks, saved_steps, small_recipe

from ncp.errors import InputError
from ncp.train.distributed import node


def test_the_limit_on_open_files_rises_for_512_ranks():
    soft, hard = on_ranks(1, workers.limits_after_allowing, 512, 1024, 8192)[0]
    assert 7 * 512 < soft <= hard == 8192


def test_a_hard_limit_that_is_too_low_is_named():
    with pytest.raises(InputError, match=r"512 ranks need \d+ open files.*allows 1024: raise ulimit -Hn"):
        on_ranks(1, workers.limits_after_allowing, 512, 1024, 1024)


def test_ranks_train_and_save_under_a_soft_limit_that_their_sockets_would_pass(shards, tmp_path):
    on_ranks(4, workers.train_with_few_files, small_recipe(shards, tmp_path, {"train.shard_size": 2}))
    assert saved_steps(tmp_path) == [6]


@pytest.mark.parametrize("chosen", ["TRITON_CACHE_DIR", "TRITON_HOME"])
def test_a_cache_folder_that_the_user_chose_is_kept(chosen, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv(chosen, "/mine")
    node.keep_compiler_caches_local()
    assert os.environ.get("TRITON_CACHE_DIR", "/mine") == "/mine"


@pytest.mark.parametrize(
    ("driver", "remedy"),
    [
        (node.Driver(12_080, 9), r"12\.8\. Install torch==2\.13\.0\+cu126"),
        (node.Driver(12_080, 10), r"\+cu129"),
        (node.Driver(12_090, 12), r"\+cu129"),
        (node.Driver(11_040, 8), "Update"),
    ],
)
def test_gpus_are_refused_if_their_driver_is_too_old_for_this_build(driver, remedy, monkeypatch):
    monkeypatch.setattr(node, "_driver", lambda: driver)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert node.usable_gpus() == 0  # as the tests hide all GPUs
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(InputError, match=remedy):
        node.usable_gpus()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert node.usable_gpus() == 0
