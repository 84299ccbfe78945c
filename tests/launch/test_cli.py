import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from runs import VOCAB, ncp, overrides, rows, run
from typer.testing import CliRunner

from ncp.launch.cli import app

#: What a Mac or a bare compute node may lack.
ABSENT = (
    "triton flash_attn tokenizers transformers datasets pyarrow wandb matplotlib scipy peft lm_eval huggingface_hub"
)


def ncp_without(modules, *arguments):
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({modules.split()})); from ncp.launch.cli import main; main()"
    )
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("command", [each.name for each in app.registered_commands])
def test_help_has_an_example(command):
    shown = " ".join(CliRunner().invoke(app, [command, "--help"]).output.split())
    assert f"ncp {command} " in shown.partition("Example")[2]


def test_help_imports_nothing_heavy():
    result = ncp_without(f"torch numpy omegaconf {ABSENT}", "--help")
    assert result.returncode == 0 and "train" in result.stdout, result.stderr


def test_training_needs_no_optional_library(shards, tmp_path):
    result = ncp_without(ABSENT, "train", "tiny", *overrides(shards, tmp_path / "run"))
    assert result.returncode == 0, result.stderr
    assert rows(tmp_path / "run")[-1]["step"] == 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.stesp": 3}, "unknown key train.stesp"),
        ({"model.vocab_size": VOCAB - 9, "launch.nproc": 2}, "part-0.npy"),
    ],
)
@pytest.mark.slow
def test_bad_input_ends_in_one_short_message(shards, tmp_path, changes, message):
    result = ncp("train", "tiny", *overrides(shards, tmp_path / "run", changes), check=False)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1 and message in result.stderr, result.stderr


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert CliRunner().invoke(app, ["--version"]).stdout == f"ncp-pretrain {project['version']}\n"


def test_each_line_of_a_log_has_the_time_and_the_rank(shards, tmp_path, capsys):
    run(shards, tmp_path)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) > 6 and all(re.match(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d rank 0\] ", line) for line in lines)


def test_debug_shows_the_traceback_of_a_message_with_its_hidden_cause(tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("train: [")
    plain, debugged = (ncp(*options, "train", recipe, check=False) for options in ([], ["--debug"]))
    assert plain.returncode == debugged.returncode == 2 and debugged.stderr.endswith(plain.stderr)
    assert "Traceback" not in plain.stderr and "yaml.parser.ParserError" in debugged.stderr
