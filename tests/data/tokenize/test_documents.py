import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from data_hub import NAME, handler_for
from data_shards import documents_in

from ncp.data.tokenize import records
from ncp.errors import InputError


def lines(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def in_two_frames(compress):
    """As files joined with `cat` are."""
    return lambda content: compress(content[:1000]) + compress(content[1000:])


COMPRESSIONS = {
    "a.jsonl": bytes,
    "a.json.gz": in_two_frames(gzip.compress),
    "a.JSONL.ZST": in_two_frames(zstandard.compress),
    "a.ndjson.bz2": bz2.compress,
    "a.jsonl.xz": lzma.compress,
}


@pytest.mark.parametrize("name", COMPRESSIONS)
def test_json_lines_with_any_compression(tmp_path, run_tokenize, texts, name):
    texts = [*texts, "naïve \u2028 \x85 漢字 🙂\r\n\x00"]
    (tmp_path / name).write_bytes(COMPRESSIONS[name](lines(texts, "body")))
    assert documents_in(run_tokenize(tmp_path, "--text-field", "body")) == texts


@pytest.mark.parametrize("name", list(COMPRESSIONS)[1:])
def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path, run_tokenize, texts, name):
    (tmp_path / name).write_bytes(COMPRESSIONS[name](lines(texts))[:-20])
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        run_tokenize(tmp_path / name, "--skip-bad")


def test_parquet(tmp_path, run_tokenize, texts):
    table = pyarrow.table({"id": range(len(texts) + 1), "text": [*texts, None]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=70)
    with pytest.raises(InputError, match=r"a\.parquet, row 301: the text is null"):
        run_tokenize(tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"no field 'body'; choose one of \['id', 'text'\]"):
        run_tokenize(tmp_path / "a.parquet", "--text-field", "body", "--skip-bad")
    assert documents_in(run_tokenize(tmp_path / "a.parquet", "--skip-bad")) == texts


@pytest.mark.parametrize(
    "saved",
    [
        lambda clean: b"\xef\xbb\xbf" + clean,
        lambda clean: clean.replace(b"\n", b"\r\n"),
        lambda clean: clean.replace(b"\n", b"\r"),
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_marks_and_line_ends_make_no_difference(tmp_path, run_tokenize, texts, saved, name):
    expected = texts[:1] if name == "a.txt" else texts[:5]
    (tmp_path / name).write_bytes(saved(texts[0].encode() if name == "a.txt" else lines(expected)))
    assert documents_in(run_tokenize(tmp_path / name)) == expected


def test_blank_lines_and_blank_documents_are_passed_over(tmp_path, run_tokenize):
    (tmp_path / "a.jsonl").write_bytes(b"\n \n" + lines(["one", "", " \n"]) + b"\n\xef\xbb\xbf" + lines(["two"])[:-1])
    assert documents_in(run_tokenize(tmp_path / "a.jsonl")) == ["one", "two"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not one JSON object"),
        (b"[" * 1900, "not one JSON object"),
        (b'["text"]', "not a JSON object but a list"),
        (b'{"body": "x"}', r"no field 'text'; choose one of \['body'\]"),
        (b'{"text": 5}', "the text is int"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "not UTF-8"),
        (b'{"text": "' + b"x" * 5000 + b'"}', "over the limit of 2,000 characters"),
    ],
    ids=range(8),
)
def test_a_bad_record_is_named_by_file_and_line_or_skipped(tmp_path, run_tokenize, monkeypatch, line, cause):
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARACTERS", 2000)
    (tmp_path / "a.jsonl").write_bytes(lines(["one"]) + b"\n" + line + b"\n" + lines(["two"]))
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: {cause}"):
        run_tokenize(tmp_path / "a.jsonl")
    assert documents_in(run_tokenize(tmp_path / "a.jsonl", "--skip-bad")) == ["one", "two"]
    assert "line 3" in run_tokenize.printed and "skipped 1 bad" in run_tokenize.printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\ncaf\xe9", "a.txt, line 2: not UTF-8"),
        ("text".encode("utf-16-le"), "a.txt, line 1: not UTF-8"),
        (b"x" * (records.MAX_DOCUMENT_CHARACTERS + 1), "a.txt: over the limit of 16,777,216"),
        (b" \n", "hold no text"),
    ],
    ids=range(4),
)
def test_bad_text_files(tmp_path, run_tokenize, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        run_tokenize(tmp_path / "a.txt")


def test_a_folder_gives_its_text_and_source_files_and_tells_of_the_rest(tmp_path, run_tokenize):
    for name in ["b.py", "a/c.MD", "test/d.py", "e.pyc", "info.json", ".git/f.txt", "LICENSE"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert documents_in(run_tokenize(tmp_path, "--exclude", "test")) == ["a/c.MD", "b.py"]
    assert "passing over 3 files" in run_tokenize.printed
    chosen = run_tokenize(tmp_path, "--include", "*.py", "--include", "LICENSE", out="chosen")
    assert documents_in(chosen) == ["LICENSE", "b.py", "test/d.py"]


def test_a_mistyped_input_is_not_taken_for_a_data_set(run_tokenize):
    with pytest.raises(InputError, match=r"does not exist .*hf:OWNER/NAME"):
        run_tokenize("corpus/trian")
    with pytest.raises(InputError, match="need a data set"):
        run_tokenize(__file__, "--split", "test")


CARD = """---
configs:
- config_name: all
  data_files:
  - {split: train, path: "*/*.parquet"}
- config_name: small
  data_files:
  - {split: train, path: "a/*.parquet"}
  - {split: test, path: "b/*.parquet"}
---
"""


def test_a_data_set_by_subset_and_split(tmp_path, run_tokenize, texts, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for number, name in enumerate(["a/0", "a/1", "b/0"]):
        path = tmp_path / f"set/{name}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.table({"text": texts[100 * number :][:100]}), path)
    (tmp_path / "set/README.md").write_text(CARD)
    name = f"hf:{tmp_path}/set"
    assert documents_in(run_tokenize(name, "--subset", "all", out="all")) == texts
    assert documents_in(run_tokenize(name, "--subset", "small", "--split", "test", out="test")) == texts[200:]
    for options, message in [
        (["--subset", "large"], "large.*small"),
        (["--subset", "small", "--split", "dev"], "dev.*test"),
        (["--subset", "small", "--text-field", "body"], "body"),
    ]:
        with pytest.raises(InputError, match=message):
            run_tokenize(name, *options)


def test_a_hub_data_set_is_read_at_its_revision_and_noticed_when_that_moves(tmp_path, server, texts, tokenizer_file):
    pytest.importorskip("datasets")
    old, new = "a" * 40, "b" * 40
    for commit, content in [(old, texts[:200]), (new, texts[100:])]:
        (tmp_path / commit / "a").mkdir(parents=True)
        (tmp_path / commit / "README.md").write_text(CARD)
        for number in range(2):
            table = pyarrow.table({"text": content[100 * number :][:100]})
            pyarrow.parquet.write_table(table, tmp_path / commit / f"a/{number}.parquet")
    branches = {"main": new, "v1": old}
    server.RequestHandlerClass = handler_for(branches)

    def tokenize():
        # In a new process, since the client reads its address when it is imported.
        script = "import typer; from ncp.launch.commands.tokenize import tokenize; typer.run(tokenize)"
        options = f"hf:{NAME} --subset all --revision v1 --held-out 0 --out out --tokenizer".split()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "DO_NOT_TRACK": "1"}
        command = [sys.executable, "-c", script, *options, tokenizer_file]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)

    for _ in range(2):
        result = tokenize()
        assert result.returncode == 0, result.stderr
    assert documents_in(tmp_path / "out") == texts[:200]
    branches["v1"] = new
    assert "changed" in tokenize().stderr
