import gc
from types import SimpleNamespace

import pytest
import torch
import workers
from runs import on_ranks, rows, run, small_recipe

from ncp.train.checkpoint import Checkpointer
from ncp.train.distributed.ranks import Ranks
from ncp.train.monitoring import pacing
from ncp.train.tasks.task import Task
from ncp.train.trainer import Trainer


@pytest.mark.parametrize(
    ("owner", "method", "counted"),
    [(Checkpointer, "save", [0, 0, 1, 1, 2, 2]), (Ranks, "total", None), (Task, "validate", [0] * 6)],
)
def test_training_time_counts_saves_and_collectives_but_not_validation(
    owner, method, counted, shards, tmp_path, monkeypatch
):
    """On a clock that nearly stands still, except that each call of the method takes 1,000 seconds."""
    clock, original = SimpleNamespace(now=0.0), getattr(owner, method)

    def tick():
        clock.now += 1e-3
        return clock.now

    def slow(*arguments):
        clock.now += 1000
        return original(*arguments)

    monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=tick))
    monkeypatch.setattr(owner, method, slow)
    logged = rows(run(shards, tmp_path, {"checkpoint.every": 2}))
    thousands = [round(row["seconds"] / 1000) for row in logged]
    assert thousands == counted if counted else thousands == sorted(set(thousands))
    assert logged[2]["tokens_per_s"] == pytest.approx(5 * 18 / (logged[2]["seconds"] - logged[1]["seconds"]))


def test_all_ranks_collect_garbage_at_the_same_steps(shards, tmp_path):
    recipe = small_recipe(shards, tmp_path, {"log.validate_every": None})
    assert on_ranks(2, workers.train_listing_collections, recipe) == [([2, 4], True)] * 2


@pytest.mark.parametrize(
    "settings", [{}, {"train.recompute": "selective", "train.precision": "bf16", "train.reshard": True}]
)
def test_a_step_leaves_no_tensor_for_the_garbage_collector(settings, shards, tmp_path, monkeypatch):
    """Such a tensor would hold its memory until the next scheduled collection."""
    train_on, left = Trainer.train_on, []

    def watched(self, *arguments):
        if self.step == 2:
            gc.collect()
        if self.step == 4:
            gc.set_debug(gc.DEBUG_SAVEALL)
            gc.collect()
            gc.set_debug(0)
            left.append([each.shape for each in gc.garbage if type(each) is torch.Tensor])
            gc.garbage.clear()
        return train_on(self, *arguments)

    monkeypatch.setattr(Trainer, "train_on", watched)
    run(shards, tmp_path, settings | {"log.validate_every": None})
    assert left == [[]]
