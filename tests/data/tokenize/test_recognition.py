"""Inputs are read as what they are, whatever they are called and however they are reached."""

import gzip
import json
import os
import random

import numpy as np
import pytest
from data_shards import corpus_of, documents_in, random_ids, take, write_raw
from tokenizers import pre_tokenizers

from ncp.data.shards import sources
from ncp.data.tokenize import thinning
from ncp.data.tokenize.documents import Selection, find_inputs
from ncp.data.tokenize.stream import DocumentStream
from ncp.data.tokenize.tokenizer_training import train_tokenizer
from ncp.errors import InputError

TEXTS = [f"Document number {number}." for number in range(20)]


def write_lines(path, texts, field="text"):
    content = "".join(json.dumps({field: text}) + "\n" for text in texts).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def inputs_of(*paths, field="text"):
    return find_inputs(list(map(str, paths)), Selection(field), out="")[0]


def records_of(*paths, field="text"):
    return [record for each in inputs_of(*paths, field=field) for record in each.records()]


@pytest.mark.parametrize(
    "suffixes", [".aa .ab .ac", ".00 .01 .02", "_aa _ab _ac", "aa ab ac", ".part-0 .part-1 .part-2", ".cb .cc .cd.gz"]
)
def test_a_folder_gives_the_pieces_from_split_and_not_what_lies_beside_them(tmp_path, run_tokenize, suffixes):
    for number, suffix in enumerate(suffixes.split()):
        write_lines(tmp_path / f"in/s.jsonl{suffix}", TEXTS[7 * number :][:7])
    for suffix in (".bak", ".md5", ".idx", ".sha256", ".tmp"):
        write_lines(tmp_path / f"in/s.jsonl{suffix}", ["a copy"])
    assert documents_in(run_tokenize(tmp_path / "in")) == TEXTS
    assert [record.row["text"] for record in records_of(tmp_path / "in", field=None)] == TEXTS


@pytest.mark.parametrize("name", ["s.jl", "xaa", "data.txt", "dump.gz"])
def test_json_lines_are_known_by_their_content(tmp_path, run_tokenize, name):
    path = write_lines(tmp_path / name, TEXTS, "body")
    with pytest.raises(InputError, match=r"line 1: no field 'text'; choose one of \['body'\]"):
        run_tokenize(path)
    assert documents_in(run_tokenize(path, "--text-field", "body")) == TEXTS
    assert [record.row for record in records_of(path, field=None)] == [{"body": text} for text in TEXTS]
    assert [record.text for record in records_of(write_lines(path, ["alone"]))] == ["alone"]


def test_a_piece_that_starts_inside_a_line_names_that_line(tmp_path):
    path = write_lines(tmp_path / "xab", TEXTS)
    path.write_bytes(path.read_bytes()[12:])
    first, *rest = records_of(path)
    assert "not one JSON object" in first.fault
    assert [record.text for record in rest] == TEXTS[1:]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jl", "function f(x)\n    Dict{Int,Int}()\nend\n"),
        ("s.jsonl.md", '# Rows\n{"text": "a"}\n{"text": "b"}\n{"text": "c"}\n'),
        ("settings.txt", '{"colour": "red"}\n'),
        ("a.js", "{}\n{}\n"),
    ],
)
def test_text_that_resembles_records_stays_text(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [record.text for record in records_of(tmp_path)] == [content]


def test_plain_text_gives_no_pairs(tmp_path):
    (tmp_path / "a.txt").write_text("A question?\nAn answer.\n")
    with pytest.raises(InputError, match=r"a\.txt has no rows"):
        records_of(tmp_path / "a.txt", field=None)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_with_several_names_is_read_once(tmp_path, link):
    path = write_lines(tmp_path / "in/a.jsonl", TEXTS)
    link(path, tmp_path / "in/b.jsonl")
    link(path, tmp_path / "c.jsonl")
    (tmp_path / "linked").symlink_to(tmp_path / "in")
    records = records_of(path, tmp_path / "c.jsonl", tmp_path / "linked", tmp_path / "in")
    assert [record.text for record in records] == TEXTS


@pytest.mark.parametrize("name", ["b.jsonl.gz", "b.json.zst", "b.txt.xz", "b.jsonl.bz2", "b.parquet"])
def test_a_packed_file_of_no_bytes_is_a_bad_record(tmp_path, run_tokenize, name):
    write_lines(tmp_path / "in/a.jsonl.gz", TEXTS)
    (tmp_path / "in" / name).touch()
    with pytest.raises(InputError, match=f"{name}: has 0 bytes"):
        run_tokenize(tmp_path / "in")
    assert documents_in(run_tokenize(tmp_path / "in", "--skip-bad")) == TEXTS
    assert name in run_tokenize.printed


@pytest.mark.parametrize("name", ["b.jsonl", "b.jsonl.gz"])
def test_a_file_of_no_records_is_named_once(tmp_path, run_tokenize, name):
    write_lines(tmp_path / "in/a.jsonl", TEXTS)
    write_lines(tmp_path / "in" / name, [])
    assert documents_in(run_tokenize(tmp_path / "in", "--train-vocab", 300, tokenizer=None)) == TEXTS
    assert run_tokenize.printed.count(f"{name} is empty") == 1


def test_patterns_match_in_a_folder_whose_name_looks_like_one(tmp_path, monkeypatch):
    write_lines(tmp_path / "x [2024]/a.jsonl", TEXTS)
    write_lines(tmp_path / "x 2/a.jsonl", ["another folder"])
    shard = write_raw(tmp_path / "x [2024]/deep/a.npy", random_ids(99))
    monkeypatch.chdir(tmp_path / "x [2024]")
    assert [record.text for record in records_of("*.jsonl")] == TEXTS
    assert [record.text for record in records_of("../x [0-9]/*.jsonl")] == ["another folder"]
    assert corpus_of("**/*.npy").window(0).shard.path == shard


def sample_of(*paths):
    return DocumentStream(inputs_of(*paths), 0, None).sample()


def test_ordinary_text_is_not_thinned(tmp_path, texts):
    texts = [*texts, " ".join(texts)]
    sample = sample_of(write_lines(tmp_path / "a.jsonl", texts))
    assert train_tokenizer(sample, 600).definition == train_tokenizer(texts, 600).definition


@pytest.mark.parametrize("first", [0x4E00, 0x1F400, ord("a")])
def test_a_tokenizer_learns_from_a_bounded_number_of_distinct_words_from_all_over(tmp_path, monkeypatch, first):
    """Two records without spaces. Each half of each has an alphabet of its own."""
    monkeypatch.setattr(thinning, "MAX_WORD_BYTES", 400_000)
    alphabets = [[chr(first + 6 * part + letter) for letter in range(6)] for part in range(4)]
    halves = ["".join(random.Random(0).choices(alphabet, k=50 * 4096)) for alphabet in alphabets]
    paths = [write_lines(tmp_path / f"{n}.jsonl", [halves[2 * n] + halves[2 * n + 1]]) for n in range(2)]
    pieces = list(sample_of(*paths))
    split = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    assert 350_000 < sum(map(len, {word for piece in pieces for word, _ in split(piece)})) <= 400_000
    assert {(ord(piece[0]) - first) // 6 for piece in pieces} == {0, 1, 2, 3}


def zero(path, start, length):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(length))


@pytest.mark.parametrize(
    ("read_through", "start", "length"),
    [(True, 300_001, 140_000), (False, 50_000, 1_900_000), (False, 0, 140_000), (False, 1_860_000, 140_000)],
)
def test_a_hole_in_a_shard_is_refused_before_training(tmp_path, monkeypatch, read_through, start, length):
    monkeypatch.setattr(sources, "READ_THROUGH_BYTES", read_through << 30)
    zero(write_raw(tmp_path / "a.npy", random_ids(1_000_000)), start, length)
    with pytest.raises(InputError, match=r"a\.npy is damaged: .* zero bytes in a row"):
        corpus_of(tmp_path)


def test_a_small_shard_of_nothing_but_zeros_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.npy is damaged"):
        corpus_of(write_raw(tmp_path / "a.npy", np.zeros(5000)))


def test_a_hole_in_a_remote_shard_stops_the_run_before_any_window_of_it(tmp_path, server, monkeypatch):
    monkeypatch.setattr(sources, "READ_THROUGH_BYTES", 0)
    zero(write_raw(tmp_path / "a.npy", random_ids(200_000)), 100_000, 140_000)
    corpus = corpus_of(f"{server.url}/a.npy", seq_len=1000)
    shard = corpus.window(0).shard
    for start in (50_000, 85_000, 119_000):
        with pytest.raises(InputError, match=r"a\.npy is damaged"):
            shard.read(start, 1000, corpus.vocab_size)


def test_a_small_hole_is_found_in_our_own_shards(tmp_path, run_tokenize, texts):
    out = run_tokenize(write_lines(tmp_path / "a.jsonl", texts))
    zero(out / "part-000000.npy", 20_480, 4096)
    with pytest.raises(InputError, match=r"part-000000\.npy is damaged: .* at byte 20,4"):
        corpus_of(out, vocab=None)


@pytest.mark.parametrize(("row", "save"), [(8192, write_raw), (131_072, np.save)])
def test_rows_padded_with_zeros_are_no_hole(tmp_path, row, save):
    rows = np.zeros((4, row), "uint16")
    rows[:, :100] = 1 + random_ids(400, 40_000).reshape(4, 100)
    save(tmp_path / "a.npy", rows)
    windows = take(corpus_of(tmp_path, seq_len=4096), 1, rows.size // 4096)[0].tokens
    assert windows.sum() == rows.sum()
