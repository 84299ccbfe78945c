"""The committed tree, installed into a clean environment and used from an unrelated folder."""

import json
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def call(*command, cwd=None):
    result = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def wheel(tmp_path):
    call("git", "clone", ROOT, tmp_path / "source")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", tmp_path / "source")
    [built] = (tmp_path / "dist").glob("*.whl")
    packed = {name for name in zipfile.ZipFile(built).namelist() if ".dist-info/" not in name}
    source = call("git", "ls-files", ":!tests", ":!bench", ":!docs", ":!examples", cwd=tmp_path / "source").split()
    assert packed == {f"ncp/{name}" for name in source if name.endswith((".py", ".yaml", ".cpp", ".sh"))}
    return built


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_from_text_to_a_sample(source, tmp_path):
    call(sys.executable, "-m", "venv", tmp_path / "env")
    call(tmp_path / "env/bin/pip", "install", "--constraint", ROOT / "constraints.txt", source(tmp_path))
    (elsewhere := tmp_path / "another folder").mkdir()

    def ncp(*arguments):
        return call(tmp_path / "env/bin/ncp", *arguments, cwd=elsewhere)

    text = Path(sysconfig.get_path("stdlib"), "email")
    ncp("tokenize", text, "--include", "*.py", "--train-vocab", 512, "--out", "shards")
    training = "train", "tiny", "data.paths=shards", "launch.nproc=2"
    assert "FSDP2 on 2 cpu rank(s)" in ncp(*training, "train.stop_at=20")
    assert "Resuming from step 20" in ncp(*training)
    rows = [json.loads(line) for line in (elsewhere / "runs/tiny/metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [*range(1, 41)] and rows[39]["val/ntp"] < rows[19]["val/ntp"]

    ncp("export", "runs/tiny", "--out", "model")
    sampling = "--prompt", "def ", "--max-tokens", 12, "--temperature", 0
    exported, trained = (ncp("generate", model, *sampling) for model in ("model", "runs/tiny"))
    assert exported.startswith("def ") and exported.splitlines()[0] == trained.splitlines()[0]
