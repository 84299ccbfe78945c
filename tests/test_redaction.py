"""Secrets in addresses stay in recipe.yaml, and escape codes in names do not reach the terminal."""

import base64
import json
import shutil
import stat
import sys
from pathlib import Path

import pytest
from data_server import FaultyServer
from runs import SMALL_RUN, results, run
from typer.testing import CliRunner

from ncp.data.config import DataConfig, HeldOutConfig
from ncp.data.remote.download import Download
from ncp.data.remote.facts import RemoteFacts
from ncp.errors import InputError
from ncp.launch.cli import app
from ncp.launch.recipe import load_recipe
from ncp.redaction import redact, redact_settings, restore_secrets, safe_text
from ncp.train.loop import train

SECRETS = ("PASSW0RD", "T0KEN")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://alice:PASSW0RD@host:80/a.npy?signature=T0KEN&b=/c", "http://host:80/a.npy"),
        ("cannot read https://T0KEN@host/a?T0KEN: HTTP 401", "cannot read https://host/a: HTTP 401"),
        ("['http://a:P@SS@host/x?s=1', 's3://key:se/cr+et@bucket/y?v=2']", "['http://host/x', 's3://bucket/y']"),
        ("data.paths=[http://u:p@host/a?s=1,http://u:p@host/b?s=2]", "data.paths=[http://host/a,http://host/b]"),
        ("s3://key:9/PASSW0RD+c@bucket/a@b", "s3://bucket/a@b"),
        ("https://me@corp.com:ab/PASSW0RD@host/a", "https://host/a"),
        ("https://me:/PASSW0RD@host/a", "https://host/a"),
        ("https://me:PASSW0RD@host:8080/a@b", "https://host:8080/a@b"),
        ("http://host?mail=a@b&s=T0KEN.", "http://host."),
        (str(Path("http://alice:PASSW0RD@host/a?s=T0KEN")), "http:/host/a"),
    ],
)
def test_passwords_and_queries_are_removed(text, expected):
    assert redact(text) == redact(expected) == str(InputError(text)) == expected


@pytest.mark.parametrize(
    "text", ["s3://bucket/part-?.npy", "hf://datasets/a/b@main/c", "http://[::1]:80/a@b", "/data/a@b?c=d", "me@host"]
)
def test_globs_revisions_and_local_paths_are_kept(text):
    assert redact(text) == text


@pytest.mark.parametrize("password", ["12/PASSW0RD", "p@ss/PASSW0RD"])
def test_a_password_that_reads_as_a_host_and_a_path_is_refused_unseen(password):
    with pytest.raises(InputError, match=r"data\.paths has an address.*%2F") as error:
        load_recipe("tiny", [f"data.paths=[https://me:{password}@host/a.npy]"])
    assert "PASSW0RD" not in str(error.value)


@pytest.mark.parametrize("path", ["https://host:8080/a@b", "https://a.example:8080/b@c/d", "hf://datasets/x/y@rev/a"])
def test_an_ordinary_address_with_an_at_sign_is_accepted_and_kept(path):
    assert redact(load_recipe("tiny", [f"data.paths={path}"]).data.paths) == [path]


def test_settings_lose_only_their_addresses_secrets_and_get_them_back(tmp_path):
    paths = ["http://alice:pass word@host/a?id=1", "http://host/a?id=2"]
    settings = {"data": {"paths": paths, "prompt": "See http://host/?q={question}", "seq_len": 8}}
    stored = redact_settings(settings)
    assert stored == {"data": settings["data"] | {"paths": ["http://host/a"] * 2}}
    assert restore_secrets(stored, tmp_path / "recipe.yaml") == stored
    (tmp_path / "recipe.yaml").write_text(json.dumps(settings))
    assert restore_secrets(stored, tmp_path / "recipe.yaml") == settings
    elsewhere = {"data": {"paths": ["http://other/a"] * 2}}
    assert restore_secrets(elsewhere, tmp_path / "recipe.yaml") == elsewhere


def test_control_characters_are_spelled_out():
    assert safe_text("a\x1b[2J\x9b\u202e\r\n\t名") == r"a\x1b[2J\x9b\u202e\r" + "\n\t名"


def test_remote_facts_keep_no_secret():
    facts = RemoteFacts()
    for path in "http://host/a", "http://alice:PASSW0RD@host/b":
        facts.recall(path, "files", lambda path=path: [path])
    assert list(facts.to_dict()["answers"].values()) == [["http://host/a"]]


@pytest.fixture
def server(shards):
    served = FaultyServer(shards)
    yield served
    served.stop()


def address(server, name="part-0.npy", token="T0KEN"):
    return server.url.replace("://", "://alice:PASSW0RD@") + f"/{name}?signature={token}"


def command(*words):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def leaks(folder):
    """Return the files that hold a secret in their name or content, other than private recipes."""
    found = []
    for path in (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()):
        is_private = path.name == "recipe.yaml" and stat.S_IMODE(path.stat().st_mode) == 0o600
        content = str(path).encode() + (b"" if is_private else path.read_bytes())
        found += [path] * any(secret.encode() in content for secret in SECRETS)
    return found


def test_two_addresses_are_not_fetched_into_one_file(server, tmp_path):
    config = DataConfig(paths=[address(server, token=1), address(server, token=2)])
    with pytest.raises(InputError, match="would both be copied"):
        Download(config, HeldOutConfig(windows=0)).copy(tmp_path)


@pytest.mark.slow
def test_a_run_resumes_and_is_evaluated_with_secrets_that_only_its_recipe_holds(shards, server, tmp_path, capsys):
    folder = run(address(server), tmp_path / "run", {"train.stop_at": 2})
    train(load_recipe(folder, ["train.stop_at=4"]))
    run(address(server, token="T0KEN-renewed"), folder)
    assert results(folder) == results(run(shards / "part-0.npy", tmp_path / "local"))

    server.requests.clear()
    printed = [capsys.readouterr().out, command("eval", folder, "--json")]
    assert {headers["Authorization"] for _, headers in server.requests} == {
        "Basic " + base64.b64encode(b"alice:PASSW0RD").decode()
    }
    printed += [
        command("eval", folder, "--checkpoints", "--limit", 2, "--shards", address(server, "part-1.npy")),
        command("data", folder, "--step", 1),
        command("export", folder, "--out", tmp_path / "export"),
        command("report", folder, tmp_path / "local", "--plots", tmp_path / "plots"),
        command("compare", folder, tmp_path / "local", "--json"),
    ]
    with pytest.raises(InputError, match=r"missing\.npy") as error:
        run(address(server, "missing.npy"), tmp_path / "failed")
    printed += [str(error.value), command("status", tmp_path / "failed", "--json")]
    assert not leaks(tmp_path) and not [text for text in printed for secret in SECRETS if secret in text]
    assert "PASSW0RD" in (folder / "recipe.yaml").read_text()


@pytest.mark.slow
def test_a_sweep_over_addresses_has_no_secret_in_its_names_or_files(server, tmp_path, capfd):
    settings = {key: value for key, value in SMALL_RUN.items() if value is not None} | {"train.steps": 2}
    content = {"recipes": "tiny", "set": settings, "grid": {"data.paths": [address(server)]}}
    (tmp_path / "grid.yaml").write_text(json.dumps(content))
    folder = tmp_path / "sweep"
    printed = [command("sweep", tmp_path / "grid.yaml", f"run.dir={folder}") for _ in range(2)]
    printed += [command("status", folder), command("report", folder), *capfd.readouterr()]
    assert "All runs are finished" in printed[1]
    assert not leaks(folder) and not [text for text in printed for secret in SECRETS if secret in text]


def test_a_colleague_can_report_on_a_run_whose_recipe_is_private(server, tmp_path, monkeypatch):
    folder, read_bytes = run(address(server), tmp_path / "run"), Path.read_bytes
    shutil.copytree(folder, tmp_path / "copy")

    def as_another_user(path):
        if path.name == "recipe.yaml":
            raise PermissionError(13, "Permission denied")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", as_another_user)
    assert "+0.0000" in command("compare", folder, tmp_path / "copy")
    assert "finished" in command("status", folder)


@pytest.mark.slow
def test_wandb_gets_no_secret_from_the_recipe_or_the_command_line(server, tmp_path, monkeypatch):
    import wandb

    for kind in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    try:
        callers = wandb.init(dir=tmp_path)
        monkeypatch.setattr(sys, "argv", arguments := ["ncp", "train", f"data.paths={address(server)}"])
        run(address(server), tmp_path / "run", {"log.wandb_project": "test"})
        callers.log({"still": 1})
        assert wandb.run is callers and sys.argv is arguments
        callers.finish()
    finally:
        wandb.teardown()
    assert list(tmp_path.glob("run/wandb/offline-*/*.wandb")) and not leaks(tmp_path / "run")


def test_escape_codes_in_names_do_not_reach_the_terminal(shards, tmp_path, capsys):
    name = "a\x1b]0;title\x07"
    recipe = {"extends": "tiny", "run": {"name": name}, "data": {"sources": {name: [str(shards)]}, "dtype": "uint16"}}
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe))
    given = [tmp_path / "mine.yaml", "model.vocab_size=67", "train.steps=2", f"run.dir={tmp_path / name}"]
    given += ["train.batch_size=2", "data.seq_len=16", "data.held_out.windows=2"]
    train(load_recipe(given[0], given[1:]))
    printed = [capsys.readouterr().out, command("data", *given), command("data", *given, "--step", 1)]
    printed += [command("plan", *given), command("status", tmp_path / name), command("eval", tmp_path / name)]
    assert not [text for text in printed if "\x1b" in text] and all(r"\x1b" in text for text in printed[:5])
