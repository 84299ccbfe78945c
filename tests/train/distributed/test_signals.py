import signal
import subprocess
import sys

import pytest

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


@pytest.mark.parametrize(("early", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (0, -signal.SIGTERM)])
def test_a_request_that_is_passed_on_late_does_not_kill_a_command_that_has_stopped(early, status):
    assert subprocess.run([sys.executable, "-c", PROGRAM, "work", str(int(early))]).returncode == status
