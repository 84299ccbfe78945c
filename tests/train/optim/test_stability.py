import json

import numpy as np
import pytest
import torch
from runs import assert_same_run, rows, run, saved_state

from ncp.train.config import OptimConfig
from ncp.train.distributed.sharding import local
from ncp.train.distributed.watchdog import Judge, Report
from ncp.train.optim.guard import StepGuard
from ncp.train.optim.optimizer import Optimizer
from ncp.train.trainer import Trainer

QUICK = {"checkpoint.every": 1, "checkpoint.keep": None, "data.held_out.windows": 0}


def at_step(monkeypatch, step, spoil):
    """`spoil` takes the optimiser and the loss just before the update, and returns the loss."""
    now, train_on, update = [], Trainer.train_on, Optimizer.step
    monkeypatch.setattr(
        Trainer, "train_on", lambda self, *arguments: now.append(self.step + 1) or train_on(self, *arguments)
    )
    monkeypatch.setattr(
        Optimizer,
        "step",
        lambda self, lr, loss, *more: update(self, lr, spoil(self, loss) if now[-1] == step else loss, *more),
    )


@pytest.mark.parametrize(("kind", "value"), [("momenta", torch.nan), ("means", torch.inf)])
def test_one_non_finite_gradient_changes_nothing_and_the_run_goes_on(shards, tmp_path, monkeypatch, kind, value):
    def spoil(optimizer, loss):
        local(optimizer.parameters[next(iter(getattr(optimizer, kind)))].grad).view(-1)[3] = value
        return loss

    at_step(monkeypatch, 3, spoil)
    run(shards, tmp_path, QUICK | {"train.steps": 4})
    before, skipped, after = (saved_state(tmp_path, step) for step in (2, 3, 4))
    torch.testing.assert_close(skipped, before, atol=0, rtol=0)
    assert all(each.isfinite().all() for each in after.values())
    assert not torch.equal(after["head.weight"], before["head.weight"])
    logged = rows(tmp_path)
    assert [row["skipped_steps"] for row in logged] == [0, 0, 1, 1] and logged[2]["grad_norm"] is None


def test_a_spike_just_after_a_resume_is_skipped_by_the_saved_history(shards, tmp_path, monkeypatch):
    at_step(monkeypatch, 6, lambda _, loss: loss + 50)
    changes = QUICK | {"train.steps": 7, "optim.spike_sigmas": 30, "optim.spike_window": 6}
    whole, paused = run(shards, tmp_path / "whole", changes), tmp_path / "paused"
    for stop_at in 5, 6, None:
        run(shards, paused, changes | {"train.stop_at": stop_at})
    assert [row["skipped_steps"] for row in rows(paused)] == [0, 0, 0, 0, 0, 1, 1]
    torch.testing.assert_close(saved_state(paused, 6), saved_state(paused, 5), atol=0, rtol=0)
    assert_same_run(paused, whole)


def test_the_guard_follows_its_definition_through_saves():
    config, chance = OptimConfig(spike_sigmas=2, spike_window=10), np.random.default_rng(0)
    guard, history, verdicts = StepGuard(config, torch.device("cpu")), [], []
    for step in range(200):
        now = np.float32(chance.standard_t(2, 2) if chance.random() < 0.9 else [1, np.nan])
        recent = np.array(history[-10:])
        is_spike = len(recent) >= 5 and (now > recent.mean(0) + 2 * recent.std(0)).any()
        verdicts.append(bool(np.isfinite(now).all() and not is_spike))
        assert guard.accepts(*torch.tensor(now)).item() == verdicts[-1]
        history += [now] if np.isfinite(now).all() else []
        if step % 7 == 0:
            state, guard = json.dumps(guard.state(), allow_nan=False), StepGuard(config, torch.device("cpu"))
            guard.restore(json.loads(state))
    assert guard.skipped == verdicts.count(False) > 30


def first_verdict(report_of, ticks=200):
    """Of a judge that allows 10 ticks, or 50 in a slow phase, on four ranks."""
    judge, usual = Judge(10, 50), Report("", 0, 0, 7, "step 9", False, "train/optim/muon.py:5")
    for tick in range(ticks):
        reports = [usual._replace(host=f"n{rank // 2}", **{"beats": tick} | report_of(rank, tick)) for rank in range(4)]
        if verdict := judge.verdict(reports):
            return tick, verdict
    return None


def test_the_watchdog_lets_a_job_that_moves_be():
    assert first_verdict(lambda rank, tick: {"moves": tick // 8}) is None
    assert first_verdict(lambda rank, tick: {"slow": True, "moves": tick // 45 * (rank == 2)}) is None


@pytest.mark.parametrize(
    ("report_of", "tick", "verdict"),
    [
        (
            lambda rank, _: {"collectives": 7 - (rank == 2)},
            10,
            "rank 2 on n1 hangs in step 9, at train/optim/muon.py:5",
        ),
        (lambda rank, _: {"collectives": 7 - (rank == 2), "slow": True}, 50, "rank 2 on n1 hangs"),
        (lambda rank, tick: {"beats": min(tick, rank) if rank > 1 else tick}, 12, "rank 2 on n1, rank 3 on n1 stopped"),
        (lambda rank, _: {}, 10, "all ranks hang in step 9"),
        (lambda rank, _: {"beats": 0}, 10, "rank 0 on n0, or the launcher"),
    ],
)
def test_the_watchdog_names_who_hangs(report_of, tick, verdict):
    when, said = first_verdict(report_of)
    assert said.startswith(verdict) and when == pytest.approx(tick, abs=1)
