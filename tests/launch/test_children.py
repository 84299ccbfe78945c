"""No child outlives its command."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from jobs import children, is_running, started, wait_for
from runs import overrides
from stored_models import command

from ncp.errors import InputError

#: Measures a machine with one worker, as a speedrun does.
MEASURING = """
from ncp.launch.speedrun import design, machine
machine.FEWEST_SECONDS = 1e9
machine.compiles_on_cpu = lambda *_: False
machine.measure(machine.Machine("test", [{}], 1e9, False), design.SIZES[0], 64, [])
"""


def assert_children_end_with(process, number):
    def find_workers():
        assert process.poll() is None
        found = []
        for pid in children(process.pid):
            with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
                found += [pid] if b"\0train\0" in file.read() else []
        return found

    workers = wait_for(find_workers)
    try:
        process.send_signal(number)
        process.wait()
        wait_for(lambda: not any(map(is_running, workers)))
    finally:
        for pid in filter(is_running, workers):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_speedrun_that_is_killed_while_it_measures_leaves_no_worker(tmp_path, number):
    process = subprocess.Popen([sys.executable, "-c", MEASURING], env=os.environ | {"TMPDIR": str(tmp_path)})
    try:
        assert_children_end_with(process, number)
    finally:
        process.kill()
        process.wait()
    assert number == signal.SIGKILL or not list(tmp_path.glob("ncp-speedrun-*"))


@pytest.mark.slow
def test_a_sweep_that_is_killed_leaves_no_run_training(shards, tmp_path):
    (sweep := tmp_path / "sweep.yaml").write_text("recipes: tiny\n")
    keys = overrides(shards, tmp_path / "out", {"train.steps": 10**6})
    with started(tmp_path / "log", "ncp.launch", "sweep", sweep, *keys) as job:
        assert_children_end_with(job.process, signal.SIGKILL)


@pytest.mark.parametrize("hours", ["1e9", "inf", "nan"])
def test_a_speedrun_of_too_many_hours_is_refused_before_it_measures(tmp_path, hours):
    with pytest.raises(InputError, match="at most 8,760"):
        command("speedrun", "--hours", hours, "--out", tmp_path)
