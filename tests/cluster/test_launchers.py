"""`ncp train` and torchrun as users start them, with signals, dead ranks and hung ones."""

import os
import re
import signal
import time

import pytest
from jobs import children, environment_of, is_running, started, wait_for
from runs import assert_same_run, overrides, run, saved_steps
from slurm_cluster import free_ports

pytestmark = pytest.mark.cluster


@pytest.fixture
def train(shards, settings, holds, tmp_path):
    def train(changes=None, launcher=(), log="log"):
        arguments = overrides(shards, tmp_path / "run", settings | {"launch.nproc": 2} | (changes or {}))
        command = [*launcher, "ncp.launch", "train", "tiny", *arguments]
        return started(tmp_path / log, *command, environment=holds.environment | {"GLOO_SOCKET_IFNAME": "lo"})

    return train


def test_two_torchrun_agents_restart_after_a_worker_is_killed(train, holds, uninterrupted, tmp_path):
    torchrun = ["torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--rdzv-backend=c10d"]
    torchrun += [f"--rdzv-endpoint=127.0.0.1:{free_ports(1)[0]}", "--local-addr=127.0.0.1", "--rdzv-id=test", "-m"]
    holds.after_steps(7)
    with train(launcher=torchrun, log="first") as first, train(launcher=torchrun, log="second") as second:
        first.until(lambda: holds.held.exists() and saved_steps(tmp_path / "run") == [4])
        workers = [pid for agent in (first, second) for pid in children(agent.process.pid)]
        os.kill(next(pid for pid in workers if environment_of(pid).get("RANK") == "1"), signal.SIGKILL)
        holds.release()
        assert (first.status(), second.status()) == (0, 0), first.output() + second.output()
    assert "Resuming from step 4." in first.output() + second.output()
    assert_same_run(tmp_path / "run", uninterrupted)


def test_ctrl_c_saves_and_exits_cleanly(train, shards, settings, holds, uninterrupted, tmp_path):
    holds.after_steps(3)
    with train({"log.wandb_project": "test"}) as job:
        job.until(holds.held.exists)
        os.killpg(job.process.pid, signal.SIGINT)  # as a terminal does; the group is the job's own
        assert job.status() == 0, job.output()
    assert "Paused at step 3 of 12" in job.output() and "Traceback" not in job.output()
    assert_same_run(run(shards, tmp_path / "run", settings, ranks=2), uninterrupted)


def test_a_warning_to_the_launcher_waits_for_a_save_of_45_seconds(train, holds, tmp_path):
    holds.after_steps(3)
    with train() as job:
        job.until(holds.held.exists)
        holds.at("manifest.json@1", until_released=True)
        job.process.send_signal(signal.SIGUSR1)
        job.until(lambda: not (holds.folder / "manifest.json@1").exists())
        time.sleep(45)
        assert job.process.poll() is None and saved_steps(tmp_path / "run") == []
        holds.release()
        assert job.status() == 0, job.output()
    assert saved_steps(tmp_path / "run") == [3]


def test_a_second_job_is_refused_and_a_dead_one_leaves_no_ranks_and_no_lock(train, shards, settings, holds, tmp_path):
    holds.after_steps(2)
    with train() as job:
        job.until(holds.held.exists)
        ranks = job.ranks()
        with train(log="second") as second:
            assert second.status() == 2
        assert re.fullmatch(
            rf"\[.* rank 0\] error: another job \(process {ranks[0]} on \S+\) is writing .*\n", second.output()
        )
        job.process.kill()
        wait_for(lambda: not any(map(is_running, ranks.values())))
    assert saved_steps(run(shards, tmp_path / "run", settings)) == [8, 12]


def test_a_frozen_rank_is_named(train, holds):
    holds.after_steps(2)
    with train({"train.timeout_minutes": 0.2}) as job:
        job.until(holds.held.exists)
        ranks = job.ranks()
        os.kill(ranks[1], signal.SIGSTOP)
        holds.release()
        try:
            assert job.status() == 124, job.output()
        finally:
            if is_running(ranks[1]):
                os.kill(ranks[1], signal.SIGCONT)  # so that it sees its launcher go
    assert re.search(r"timed out: rank 1 on \S+ stopped answering", job.output())
    assert not any(map(is_running, ranks.values()))


def test_a_rank_that_the_others_wait_for_is_named_with_its_place(train, holds, tmp_path):
    holds.after_steps(2)
    with train({"train.timeout_minutes": 0.2}) as job:
        assert job.status() == 124, job.output()
    assert re.search(r"timed out: rank 0 on \S+ hangs in step 2, at \S+\.py:\d+", job.output())
    assert re.search(r"rank 0\] +File .*sitecustomize\.py", job.output()), "the log has the stack of that rank"
    [hang] = (tmp_path / "run/hangs").iterdir()
    assert str(hang) in job.output() and "sitecustomize.py" in (hang / "stacks-0.txt").read_text()
    assert "in _run" in (hang / "stacks-1.txt").read_text()
