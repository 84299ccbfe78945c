import multiprocessing
import signal
import subprocess
import sys
import time

import pytest

from ncp.train.distributed.signals import stop_requests

#: A command that gets the signal `early` during its work, and SIGTERM just after.
PROGRAM = """
import signal
from ncp.launch.cli import app, main
from ncp.train.distributed.signals import stop_requests

@app.command()
def work(early: int):
    with stop_requests():
        if early:
            signal.raise_signal(early)
    signal.raise_signal(signal.SIGTERM)

main()
"""


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_ends_on_sigterm_however_early_it_comes():
    with stop_requests() as stop:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        assert not stop.is_set()
        signal.raise_signal(signal.SIGTERM)
        assert stop.is_set()


@pytest.mark.parametrize(("early", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (0, -signal.SIGTERM)])
def test_a_request_that_is_passed_on_late_does_not_kill_a_command_that_has_stopped(early, status):
    assert subprocess.run([sys.executable, "-c", PROGRAM, "work", str(int(early))]).returncode == status
