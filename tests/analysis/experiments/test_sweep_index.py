import subprocess
import sys

from ncp.analysis.experiments.sweep_index import read_index

WRITER = """
import sys
from pathlib import Path
from ncp.analysis.experiments.sweep_index import Entry, add_to_index
print(flush=True)
sys.stdin.read()
for number in range(15):
    add_to_index(Path("sweep"), [Entry(f"{sys.argv[1]}{number}", "group")])
"""


def test_writers_at_the_same_time_lose_no_entry(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, name], cwd=tmp_path, **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 3
    expected = {f"{name}{number}" for name in "abc" for number in range(15)}
    assert {entry.folder for entry in read_index(tmp_path / "sweep")} == expected
