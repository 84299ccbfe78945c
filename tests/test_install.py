"""The committed tree, installed into a clean environment and used from an unrelated folder.

One install takes the newest version of every dependency, and the other the oldest.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def call(*command, cwd=None):
    result = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def source(tmp_path):
    call("git", "clone", ROOT, tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def env(tmp_path, monkeypatch):
    """Create a virtual environment and delete it afterwards, since pytest would keep its gigabytes."""
    # Let Python cache bytecode, or each command would compile PyTorch's modules again: see `install`.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    call(sys.executable, "-m", "venv", tmp_path / "env")
    yield tmp_path / "env"
    shutil.rmtree(tmp_path / "env")


def install(env, *requirements):
    # Skip compiling to bytecode, which takes long for the thousands of modules that are never imported.
    call(env / "bin/pip", "install", "--no-compile", *requirements)


def pinned_torch(file):
    [version] = (line.removeprefix("torch==") for line in file.read_text().splitlines() if line.startswith("torch=="))
    return Version(version)


def lower_bound(requirement):
    [version] = (each.version for each in requirement.specifier if each.operator == ">=")
    return version


def build_wheel(source, folder):
    """Build the wheel, and check that it holds all of the package's files and no others."""
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    tracked = call("git", "ls-files", ":!tests", ":!bench", ":!docs", ":!examples", cwd=source).split()
    assert packed == {f"ncp/{name}" for name in tracked if name.endswith((".py", ".yaml", ".cpp", ".sh"))}
    return wheel


def check_from_text_to_a_sample(env, folder):
    """Tokenize, train on two ranks, resume, export and generate with the environment's `ncp`, in a new folder."""
    folder.mkdir()

    def ncp(*arguments):
        return call(env / "bin/ncp", *arguments, cwd=folder)

    assert "Example" in ncp("train", "--help")
    text = Path(sysconfig.get_path("stdlib"), "email")
    ncp("tokenize", text, "--include", "*.py", "--train-vocab", 512, "--out", "shards")
    training = "train", "tiny", "data.paths=shards", "launch.nproc=2"
    assert "FSDP2 on 2 cpu rank(s)" in ncp(*training, "train.stop_at=20")
    assert "Resuming from step 20" in ncp(*training)
    rows = [json.loads(line) for line in (folder / "runs/tiny/metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [*range(1, 41)] and rows[39]["val/ntp"] < rows[19]["val/ntp"]

    ncp("export", "runs/tiny", "--out", "model")
    sampling = "--prompt", "def ", "--max-tokens", 12, "--temperature", 0
    exported, trained = (ncp("generate", model, *sampling) for model in ("model", "runs/tiny"))
    assert exported.startswith("def ") and exported.splitlines()[0] == trained.splitlines()[0]


def test_the_wheel_with_no_constraints_and_no_extras(source, env, tmp_path):
    install(env, build_wheel(source, tmp_path / "dist"))
    torch = Version(call(env / "bin/python", "-c", "from importlib.metadata import version; print(version('torch'))"))
    assert torch.release[:2] == pinned_torch(source / "requirements-newest.txt").release[:2]
    check_from_text_to_a_sample(env, tmp_path / "another folder")


def test_the_git_url_with_the_oldest_dependencies(source, env, tmp_path):
    dependencies = tomllib.loads((source / "pyproject.toml").read_text())["project"]["dependencies"]
    versions = {each.name: lower_bound(each) for each in map(Requirement, dependencies)}
    # Keep the pinned PyTorch to save a download of gigabytes. `make test-cuda` runs the oldest one.
    versions["torch"] = pinned_torch(source / "constraints.txt")
    install(env, f"git+{source.as_uri()}", *(f"{name}=={version}" for name, version in versions.items()))
    check_from_text_to_a_sample(env, tmp_path / "another folder")
