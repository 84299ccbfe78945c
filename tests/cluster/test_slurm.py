"""Jobs on a real two-node Slurm."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from jobs import wait_for
from runs import assert_same_run, ncp, overrides, saved_steps, small_recipe
from slurm_cluster import running_cluster, slurm

from ncp.errors import InputError
from ncp.launch.slurm.submit import PACKAGE, is_queued, next_job_folder, queued_job, submit

pytestmark = pytest.mark.cluster

TWO_NODES = {"launch.nodes": 2, "launch.gpus": 0, "launch.time": 60}
ENDS = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as monkeypatch, running_cluster(monkeypatch) as home:
        yield home


@pytest.fixture(autouse=True)
def empty_queue(cluster, holds, monkeypatch, tmp_path):
    for name, value in (holds.environment | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield
    holds.release()
    if left := slurm("squeue", "-h", "-o", "%i").split():
        slurm("scancel", *left)
    wait_for(lambda: not slurm("squeue", "-h"), every=0.3)


class Job:
    def __init__(self, job_id, folder):
        self.id, self.folder = job_id, folder

    def field(self, name):
        return slurm("squeue", "-h", "--states=all", f"--jobs={self.id}", f"--Format={name}:200")

    def log(self):
        path = self.folder / "slurm.log"
        return path.read_text() if path.exists() else ""

    def until(self, condition):
        wait_for(lambda: condition() or self.field("State") in ENDS, self.log, every=0.3)
        assert condition(), self.log()

    def ends(self, state="COMPLETED", attempts=1):
        self.until(lambda: self.field("State") == state)
        assert int(self.field("RestartCnt")) + 1 == attempts, self.log()
        return self.log()


@pytest.fixture
def start(shards, settings, tmp_path):
    def start(changes=None, check=False):
        recipe = small_recipe(shards, tmp_path / "run", settings | TWO_NODES | (changes or {}))
        folder = next_job_folder(recipe, check)
        return Job(submit(recipe, check=check), folder)

    return start


def test_warned_before_the_limit_it_saves_requeues_and_finishes_as_submitted(
    shards, settings, uninterrupted, holds, tmp_path
):
    """With a copy of the package and a recipe file, both spoilt after submission, and names that are not plain."""
    name = """it's "$(touch oops)" `touch oops` $HOME 100%j #1"""
    run_dir, code, recipe = tmp_path / name, tmp_path / "code" / "ncp", tmp_path / "mine.yaml"
    for part in "launch", "analysis", "train", "model", "data", "kernels", "configs":
        shutil.copytree(PACKAGE / part, code / part)
    for module in PACKAGE.glob("*.py"):
        shutil.copy(module, code)
    (code / "__init__.py").touch()
    recipe.write_text('extends: tiny\nlaunch:\n  setup:\n    - echo "set up on ${SLURM_JOB_NUM_NODES} nodes"\n')
    environment = os.environ | {"PYTHONPATH": f"{code.parent}:{os.environ['PYTHONPATH']}"}
    changes = settings | TWO_NODES | {"run.name": name, "launch.warning_minutes": 30}
    holds.after_steps(6)
    said = ncp("submit", recipe, *overrides(shards, run_dir, changes), env=environment).stdout
    job = Job(re.match(r"Submitted job (\d+)", said)[1], run_dir / "jobs" / "1")
    recipe.write_text("spoilt")
    (code / "train" / "loop.py").write_text("raise SystemExit('spoilt')")

    job.until(holds.held.exists)
    assert job.field("Name") == name
    again = small_recipe(shards, run_dir, changes)
    assert is_queued(again) and submit(again) == job.id
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=30")  # which makes the warning due
    job.until(lambda: "Asked to stop" in job.log())
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")

    log = job.ends(attempts=2)
    assert "Requeuing at step 6; the attempt ended with status 0" in log and "Resuming from step 6." in log
    assert log.count("set up on 2 nodes") == 2 and "Traceback" not in log
    assert not list(tmp_path.rglob("oops")) and not is_queued(again)
    assert_same_run(run_dir, uninterrupted)


def test_killed_with_no_warning_it_goes_on_from_the_last_checkpoint(start, uninterrupted, holds, tmp_path):
    holds.after_steps(7)
    job = start()
    job.until(lambda: holds.held.exists() and saved_steps(tmp_path / "run") == [4])
    slurm("scancel", "--signal=KILL", f"{job.id}.0")  # the ranks, not the job
    assert "Resuming from step 4." in job.ends(attempts=2)
    assert_same_run(tmp_path / "run", uninterrupted)


def test_it_comes_back_when_a_node_goes_down(start, uninterrupted, holds, tmp_path):
    holds.after_steps(7)
    job = start()
    job.until(holds.held.exists)
    slurm("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    subprocess.run(["scontrol", "update", "NodeName=n2", "State=RESUME"])  # fails if it is back by itself
    assert "NODE FAILURE" in job.ends(attempts=2)
    assert_same_run(tmp_path / "run", uninterrupted)


def test_preempted_in_each_of_slurms_ways_it_comes_back(start, uninterrupted, holds, tmp_path):
    """Requeued by Slurm, then given time to end, then cancelled at once. SIGTERM also ends W&B's helper."""
    holds.after_steps(3)
    job = start({"launch.retries": 0, "log.wandb_project": "test"})
    for following in "graceful", "abrupt", "main":
        job.until(holds.held.exists)
        restarts = job.field("RestartCnt")
        urgent = slurm("sbatch", "--parsable", "--partition=urgent", "--nodes=2", "--wrap=sleep infinity")
        job.until(lambda before=restarts: job.field("RestartCnt") != before and job.field("State") == "PENDING")
        holds.release()
        if following != "main":
            holds.after_steps(3)
        slurm("scontrol", "update", f"JobId={job.id}", f"Partition={following}")
        slurm("scancel", urgent)
    log = job.ends(attempts=4)
    assert re.findall(r"Resuming from step (\d+)", log) == ["3", "6", "9"]
    assert "Traceback" not in log
    assert_same_run(tmp_path / "run", uninterrupted)


def test_it_is_requeued_at_the_limit_though_its_ranks_cannot_end(start, holds):
    holds.after_steps(1, until_released=True)
    job = start()
    job.until(holds.held.exists)
    slurm("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")
    job.until(lambda: job.field("RestartCnt") == "1")
    assert "DUE TO TIME LIMIT" in job.log() and holds.held.exists()


def test_scancel_saves_and_stays_cancelled(start, holds, tmp_path):
    holds.after_steps(3)
    job = start()
    job.until(holds.held.exists)
    slurm("scancel", job.id)
    assert "Not requeued: the job was cancelled" in job.ends("CANCELLED")
    assert saved_steps(tmp_path / "run") == [3]


def test_a_held_job_that_is_warned_saves_and_waits(start, holds, tmp_path):
    holds.after_steps(3)
    job = start()
    job.until(holds.held.exists)
    slurm("scontrol", "hold", job.id)
    slurm("scancel", "--signal=USR1", job.id)
    job.until(lambda: job.field("State") == "PENDING")
    assert job.field("PriorityLong") == "0" and saved_steps(tmp_path / "run") == [3]


def test_where_requeue_is_refused_a_successor_goes_on(start, shards, tmp_path, monkeypatch):
    """The ranks are a wrapper that only notes its start. The variables would each make sbatch refuse the job."""
    monkeypatch.setenv("SBATCH_PARTITION", "absent")
    monkeypatch.setenv("SBATCH_GPUS_PER_NODE", "8")
    ranks = "sh -c 'echo rank $SLURM_PROCID of $SLURM_NTASKS; scontrol hold $SLURM_JOB_ID'"
    options = "[--no-requeue, -N1, -p main, --output=logs/%j.log]"
    job = start({"launch.options": options, "launch.wrapper": ranks, "launch.retries": 1})
    job.ends()
    successor_id, log = queued_job(small_recipe(shards, tmp_path / "run"))
    assert f"so job {successor_id} goes on" in (tmp_path / "logs" / f"{job.id}.log").read_text()
    successor = Job(successor_id, job.folder)
    assert successor.field("PriorityLong") == "0"
    slurm("scontrol", "release", successor.id)
    successor.ends("FAILED")
    for line in "attempt 2,", "rank 0 of 1", "2 attempt(s) in a row":
        assert line in log.read_text()


def test_bad_input_is_not_tried_again(start, tmp_path):
    log = start({"data.paths": tmp_path / "nowhere"}).ends("FAILED")
    assert "nowhere" in log and "mend the error above" in log and "Traceback" not in log


def test_a_run_that_diverges_after_a_checkpoint_fails_once(start, tmp_path):
    log = start({"optim.lr": 1e12, "checkpoint.every": 1}).ends("FAILED")
    assert "Not requeued: the run diverged" in log and saved_steps(tmp_path / "run")


def test_a_crash_that_repeats_is_tried_a_few_times(start):
    log = start({"launch.setup": "python=false", "launch.retries": 1}).ends("FAILED", attempts=2)
    assert "2 attempt(s) in a row ended without a new checkpoint" in log


def test_the_check_tries_the_allocation_and_leaves_no_run(start, tmp_path):
    job = start(check=True)
    log = job.ends()
    for line in "Kernels match", "Collectives give the right", "Resuming from step 2.", "The check passed.":
        assert line in log
    assert not list((tmp_path / "run").rglob("checkpoints"))
    assert "The check failed." in start({"launch.setup": "false"}, check=True).ends("FAILED")


def test_a_refusal_by_slurm_is_a_message_and_leaves_no_job(start, tmp_path):
    with pytest.raises(InputError, match=r"sbatch failed.*invalid partition"):
        start({"launch.partition": "absent"})
    assert not list(Path(tmp_path / "run").iterdir())
