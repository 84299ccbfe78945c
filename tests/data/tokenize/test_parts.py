import json
import random

import numpy as np
import pytest
from stored_models import TEXT, command

from ncp.data.config import DataConfig
from ncp.data.shards.corpus import Corpus
from ncp.errors import InputError


@pytest.fixture
def tokenize(tmp_path):
    chance = random.Random(0)
    (tmp_path / "text").mkdir()
    for file in range(5):
        texts = (" ".join(chance.choices(TEXT.split(), k=30)) for _ in range(20))
        (tmp_path / f"text/{file}.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    options = "--train-vocab", 290, "--held-out", 0.2
    return lambda out, *more: command("tokenize", tmp_path / "text", *options, "--out", tmp_path / out, *more)


def documents(folder, pattern):
    shards = [np.fromfile(each, "<u2") for each in folder.glob(pattern)]
    return sorted(each.tolist() for ids in shards for each in np.split(ids, np.flatnonzero(ids == 0) + 1)[:-1])


def test_parts_hold_the_documents_of_the_whole_and_read_as_one_source(tokenize, tmp_path):
    config = DataConfig(paths=[str(tmp_path / "parts")], seq_len=16)
    tokenize("whole")
    for number in 2, 0:
        tokenize("parts", "--part", f"{number}/3")
    with pytest.raises(InputError, match="lacks 1 of its 3 parts: run `ncp tokenize` with --part 1/3"):
        Corpus(config, 0, None)
    assert Corpus(DataConfig(paths=[str(tmp_path / "parts/part-00002-of-00003")], seq_len=16), 0, None).rows
    tokenize("parts", "--part", "1/3")
    for pattern in "*.npy", "held-out/*.npy":
        assert documents(tmp_path / "parts", f"*/{pattern}") == documents(tmp_path / "whole", pattern)
    corpus = Corpus(config, 0, None)
    assert corpus.source_names == ["corpus"]
    assert corpus.rows == sum(each.stat().st_size // 32 for each in tmp_path.glob("parts/*/*.npy"))


def test_the_parts_share_the_most_tokens(tokenize, tmp_path):
    for number in range(2):
        tokenize("parts", "--part", f"{number}/2", "--max-tokens", 1001)
    assert sum(each.stat().st_size for each in tmp_path.rglob("*.npy")) == 2 * 1001


@pytest.mark.parametrize(
    ("part", "message"), [("3/3", "from 0 to N - 1"), ("1", "I/N"), ("0/6", "only 5"), ("0/2", "not one of 2 parts")]
)
def test_a_wrong_part_is_refused(tokenize, part, message):
    tokenize("parts", "--part", "0/3")
    with pytest.raises(InputError, match=message):
        tokenize("parts", "--part", part)


@pytest.mark.parametrize("version", [2, 3])
def test_a_part_is_refused_if_the_list_of_files_has_changed(tokenize, tmp_path, version):
    tokenize("parts", "--part", "0/2")
    if version == 2:
        manifest = json.loads((path := tmp_path / "parts/part-00000-of-00002/manifest.json").read_text())
        del manifest["inputs_digest"], manifest["start_ids"], manifest["settings"]["bos"]
        path.write_text(json.dumps(manifest | {"version": 2}))
    (tmp_path / "text/0.jsonl").rename(tmp_path / "0.jsonl")
    with pytest.raises(InputError, match="part-00000-of-00002 differ in their lists of files"):
        tokenize("parts", "--part", "1/2")
    (tmp_path / "0.jsonl").rename(tmp_path / "text/0.jsonl")
    tokenize("parts", "--part", "1/2")


@pytest.mark.parametrize("option", [("--shard-tokens", 99), ("--max-tokens", 999), ("--train-vocab", 280)])
def test_parts_must_have_the_same_options(tokenize, option):
    tokenize("parts", "--part", "0/2")
    with pytest.raises(InputError, match=f"differ in ({option[0]}|their tokenizer)"):
        tokenize("parts", "--part", "1/2", *option)


def test_parts_that_could_not_see_each_other_are_checked_when_they_are_read(tokenize, tmp_path):
    tokenize("parts", "--part", "0/2")
    (tmp_path / "text/0.jsonl").unlink()
    tokenize("elsewhere", "--part", "1/2")
    (tmp_path / "elsewhere/part-00001-of-00002").rename(tmp_path / "parts/part-00001-of-00002")
    with pytest.raises(InputError, match="differ in their lists of files"):
        Corpus(DataConfig(paths=[str(tmp_path / "parts")], seq_len=16), 0, None)
