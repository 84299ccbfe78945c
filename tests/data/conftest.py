import pydoc_data.topics

import pytest
import typer
from data_server import FaultyServer
from typer.testing import CliRunner

from ncp.data.remote import retry, storage
from ncp.data.tokenize.tokenizer_training import train_tokenizer
from ncp.launch.commands.tokenize import tokenize


@pytest.fixture(scope="session")
def texts():
    """Some hundreds of distinct paragraphs of real prose."""
    paragraphs = (each for topic in pydoc_data.topics.topics.values() for each in topic.split("\n\n"))
    return list(dict.fromkeys(each for each in paragraphs if len(each) > 150))[:300]


@pytest.fixture(scope="session")
def tokenizer_file(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_tokenizer(texts, 500).save(folder)
    return folder / "tokenizer.json"


@pytest.fixture
def run_tokenize(tmp_path, tokenizer_file):
    """Runs the command, and returns the folder that it wrote. Its output is left in `.printed`."""
    app = typer.Typer()
    app.command()(tokenize)

    def run(*arguments, out="out", held_out=0, tokenizer=tokenizer_file):
        options = ["--out", tmp_path / out, "--held-out", held_out]
        options += ["--tokenizer", tokenizer] if tokenizer else []
        result = CliRunner().invoke(app, list(map(str, [*arguments, *options])), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        run.printed = result.output
        return tmp_path / out

    return run


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(retry, "LONGEST_PAUSE_SECONDS", 0.002)
    monkeypatch.setattr(storage, "_last_served", {})
    running = FaultyServer(tmp_path)
    yield running
    running.stop()
