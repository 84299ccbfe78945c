import json
import os

import pytest
from stored_models import command
from tokenizer_families import documents, write_rows

from ncp.data.tokenize import held_out
from ncp.data.tokenize.documents import Input, Selection, find_inputs


@pytest.mark.parametrize(
    ("tokens", "max_tokens", "share"), [(1e6, None, 0.01), (1e6, 70e9, 0.01), (70e9, None, 3e-4), (70e9, 4e9, 5e-3)]
)
def test_the_default_holds_out_one_percent_or_twenty_million_tokens(tmp_path, tokens, max_tokens, share):
    for number in range(10):
        (path := tmp_path / f"{number}.jsonl").touch()
        os.truncate(path, int(4 * tokens / 10))  # A sparse file takes no space.
    assert held_out.default_share(find_inputs([str(tmp_path)], Selection(), "")[0], max_tokens) == share


def test_inputs_of_unknown_size_go_by_the_most_tokens():
    inputs = [Input("stream", str, lambda: iter(()))]
    assert [held_out.default_share(inputs, each) for each in (None, 70e9)] == [0.01, 3e-4]


def test_a_corpus_keeps_the_share_that_it_began_with(tmp_path, tokenizer_file, monkeypatch):
    files = [write_rows(tmp_path / f"{number}.jsonl", documents(number, 50)) for number in range(2)]

    def share(out, number, *options):
        words = "--tokenizer", tokenizer_file, "--out", tmp_path / out, "--part", f"{number}/2"
        command("tokenize", *files, *words, *options)
        manifest = tmp_path / out / f"part-0000{number}-of-00002/manifest.json"
        return json.loads(manifest.read_text())["settings"]["held_out"]

    assert share("first", 0) == 0.01
    monkeypatch.setattr(held_out, "MOST_HELD_OUT_TOKENS", 1)
    assert share("first", 0) == share("first", 1) == share("asked", 0, "--held-out", 0.01) == 0.01
    assert 0 < share("second", 0) == share("second", 1) < 0.001
