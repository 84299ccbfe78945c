import os
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from data_shards import (
    SEQ_LEN,
    as_sorted_rows,
    corpus_of,
    counting,
    cut,
    first_windows,
    random_ids,
    take,
    write_raw,
)
from omegaconf import OmegaConf

from ncp.data.config import DataConfig, HeldOutConfig
from ncp.data.shards import corpus as corpus_module
from ncp.data.shards import sources
from ncp.data.shards.shard import Shard
from ncp.errors import InputError


@pytest.fixture
def two_sources(tmp_path):
    """90 windows of ids below 20,000 in three files, and 10 of ids above."""
    for number, windows in enumerate([50, 0, 40]):
        counting(tmp_path / f"web/{number}.npy", 1000 + 5000 * number, windows)
    counting(tmp_path / "code/0.npy", 30_000, 10)
    return {"web": [str(tmp_path / "web")], "code": [str(tmp_path / "code")]}


def differing(first, second):
    first, second = first.identity(), second.identity()
    return {name for name in first | second if first.get(name) != second.get(name)}


def test_without_weights_an_epoch_is_every_window_once(two_sources, tmp_path):
    corpus = corpus_of(sources=two_sources)
    expected = np.concatenate([cut(np.fromfile(path, "uint16")) for path in tmp_path.rglob("*.npy")])
    first, second = take(corpus, 2, 100)
    assert first.tokens.dtype == first.sources.dtype == np.int64
    assert as_sorted_rows(first.tokens) == as_sorted_rows(second.tokens) == as_sorted_rows(expected)
    assert not np.array_equal(first.tokens, second.tokens)


def test_weights_set_the_shares_and_rows_name_their_source(two_sources):
    corpus = corpus_of(sources=two_sources, weights={"web": 0.6, "code": 0.4})
    batch = take(corpus, 1, 100)[0]
    is_code = batch.tokens[:, 0] >= 30_000
    assert [corpus.source_names[index] == "code" for index in batch.sources] == is_code.tolist()
    assert set(np.unique(batch.tokens[is_code, 0], return_counts=True)[1]) == {4}
    for position in range(101):
        code = int(is_code[:position].sum())
        assert corpus.tokens_by_source(position) == {"code": code * 8, "web": (position - code) * 8}
    rows = {line.split()[0]: line.split()[1:] for line in corpus.summary(100)}
    assert rows["code"] == ["1", "80", "320", "40.0%", "4"]
    assert rows["web"] == ["3", "720", "480", "60.0%", "0.6667"]


def test_a_source_of_weight_zero_is_not_opened(two_sources, tmp_path):
    (tmp_path / "code/0.npy").write_bytes(b"")
    assert corpus_of(sources=two_sources, weights={"web": 1, "code": 0}).source_names == ["web"]


@pytest.mark.parametrize(("batch_size", "world"), [(6, 1), (6, 4), (7, 3), (2, 3), (20, 2)])
def test_the_order_depends_on_neither_ranks_nor_batch_size_nor_start(two_sources, batch_size, world, monkeypatch):
    monkeypatch.setattr(corpus_module, "LOCAL_TOKENS_A_READ", 3 * SEQ_LEN)
    corpus = corpus_of(sources=two_sources)
    ranks = [take(corpus, 9, batch_size, 13, rank, world) for rank in range(world)]
    for rank, batches in enumerate(ranks):
        rows = batch_size * (rank + 1) // world - batch_size * rank // world
        assert {(batch.tokens.shape, batch.sources.shape) for batch in batches} == {((rows, SEQ_LEN), (rows,))}
    joined = np.concatenate([batch.tokens for step in zip(*ranks, strict=True) for batch in step])
    assert np.array_equal(joined, first_windows(corpus, 13 + 9 * batch_size)[13:])


def test_the_seed_sets_the_order_and_the_order_of_keys_does_not(two_sources):
    base = first_windows(corpus_of(sources=two_sources), 50)
    assert np.array_equal(base, first_windows(corpus_of(sources=dict(reversed(two_sources.items()))), 50))
    assert not np.array_equal(base, first_windows(corpus_of(sources=two_sources, seed=1), 50))


def test_a_pickled_corpus_reads_the_same_in_a_process_with_only_numpy(two_sources, tmp_path):
    corpus = corpus_of(sources=two_sources, held_out=4)
    (tmp_path / "corpus.pickle").write_bytes(pickle.dumps(corpus))
    script = """
import pickle, sys
sys.modules.update(dict.fromkeys(["torch", "tokenizers", "datasets", "pyarrow", "aiohttp", "s3fs"]))
from ncp.data.shards.corpus import Corpus, DataConfig
Corpus(DataConfig(paths=["web"], seq_len=8), 0, 50_000)
batches = pickle.load(open("corpus.pickle", "rb")).batches(10**12, 5, 0, 1)
print(next(batches).tokens.tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True, timeout=60)
    assert printed.strip() == str(first_windows(corpus, 5, 10**12).tolist())


def test_closing_leaves_no_threads_and_no_open_files(tmp_path):
    for number in range(200):
        counting(tmp_path / f"{number}.npy", 100 * number + 300, 2)
    threads, files = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    assert len(take(corpus_of(tmp_path), 3, 100)) == 3
    assert set(threading.enumerate()) <= threads
    assert len(os.listdir("/dev/fd")) <= files


def test_a_six_trillion_token_mix_reads_its_last_window(tmp_path, monkeypatch):
    """Sparse files: only the window that the order names holds anything."""
    monkeypatch.setattr(Shard, "check_for_hole", lambda *_: None)
    for number in range(30):
        with (tmp_path / f"{number:02}.npy").open("wb") as file:
            file.truncate(800 * 10**9 + 4 * number)
    corpus = corpus_of(tmp_path, vocab=100_278, seq_len=8192)
    position = 6 * 10**12 // 8192 - 1
    window = corpus.window(position)
    ids = random_ids(8192, 100_278).astype("<u4")
    with open(window.shard.path, "r+b") as file:
        file.seek(4 * window.start)
        file.write(ids.tobytes())
    assert np.array_equal(first_windows(corpus, 1, position)[0], ids)


def test_identity_survives_a_move_and_names_what_changed(two_sources, tmp_path):
    base = corpus_of(sources=two_sources, held_out=4)
    shutil.copytree(tmp_path / "web", tmp_path / "moved")
    moved = {**two_sources, "web": [str(tmp_path / "moved")]}
    assert differing(base, corpus_of(sources=moved, held_out=4)) == set()
    assert differing(base, corpus_of(sources=moved, held_out=4, seed=1)) == {"run.seed"}
    assert differing(base, corpus_of(sources=moved, held_out=2)) == {"data.held_out"}
    assert differing(base, corpus_of(sources=moved, held_out=4, weights={"web": 1, "code": 1})) == {"data.weights"}
    assert "data.seq_len" in differing(base, corpus_of(sources=moved, held_out=4, seq_len=4))


@pytest.mark.parametrize(("read_through", "place"), [(True, 10_000), (False, 5), (False, 19_990)])
def test_identity_notices_one_changed_token(tmp_path, monkeypatch, read_through, place):
    monkeypatch.setattr(sources, "READ_THROUGH_BYTES", read_through << 30)
    ids = random_ids(20_000)
    before = corpus_of(write_raw(tmp_path / "a.npy", ids))
    ids[place] ^= 1
    assert differing(before, corpus_of(write_raw(tmp_path / "a.npy", ids))) == {"shards of source corpus"}


def test_a_shard_that_changes_size_during_a_run_is_refused(tmp_path):
    corpus = corpus_of(counting(tmp_path / "a.npy", 1000, 20))
    counting(tmp_path / "a.npy", 1000, 30)
    with pytest.raises(InputError, match=r"a\.npy has changed while in use"):
        take(corpus, 1, 4)


@pytest.mark.parametrize("windows", [2, 3, 24, 500])
def test_windows_held_out_of_the_shards_are_never_trained_on(tmp_path, windows):
    paths = [counting(tmp_path / "a.npy", 1000, windows - 1), counting(tmp_path / "b.npy", 20_000, 1)]
    corpus = corpus_of(tmp_path, held_out=256)
    held_out = corpus.held_out(0, 1).tokens
    assert len(held_out) == max(1, windows // 20)
    trained = set(as_sorted_rows(first_windows(corpus, 3 * windows)))
    everything = np.concatenate([cut(np.fromfile(path, "uint16")) for path in paths])
    assert sorted([*trained, *as_sorted_rows(held_out)]) == as_sorted_rows(everything)


def test_a_copy_of_a_shard_does_not_train_on_what_the_first_holds_out(tmp_path):
    files = {name: [counting(tmp_path / f"{name}.npy", 1000, 100)] for name in "ab"}
    files["b"] += [counting(tmp_path / "c.npy", 9000, 900)]
    corpus = corpus_of(sources=files, held_out=8)
    assert not set(corpus.held_out(0, 1).tokens[:, 0]) & set(first_windows(corpus, 1100)[:, 0])


def test_the_held_out_set_depends_on_neither_seed_nor_ranks_nor_weights(two_sources):
    base = corpus_of(sources=two_sources, held_out=256)
    other = corpus_of(sources=two_sources, held_out=256, seed=5, weights={"web": 1, "code": 9})
    whole = base.held_out(0, 1)
    assert [base.held_out_names[index] for index in whole.sources] == ["code", *4 * ["web"]]
    assert np.array_equal(whole.tokens, np.concatenate([other.held_out(rank, 7).tokens for rank in range(7)]))
    assert base.held_out_identity() == other.held_out_identity()
    assert base.held_out_identity() != corpus_of(sources=two_sources, held_out=2).held_out_identity()


def test_a_named_held_out_set_takes_nothing_from_training(two_sources):
    held_out = HeldOutConfig(sources={"programs": two_sources["code"]}, windows=5)
    corpus = corpus_of(*two_sources["web"], held_out=held_out)
    assert corpus.held_out_names == ["programs"]
    assert corpus.held_out(0, 1).tokens[:, 0].tolist() == [30_008, 30_024, 30_040, 30_056, 30_072]
    assert len(set(first_windows(corpus, 90)[:, 0])) == 90


def test_a_held_out_shard_that_is_trained_on_is_refused_under_any_name(two_sources, tmp_path):
    for path in (tmp_path / "web/0.npy", shutil.copy(tmp_path / "web/0.npy", tmp_path / "val.npy")):
        with pytest.raises(InputError, match=f"held-out shard {path} is also"):
            corpus_of(sources=two_sources, held_out=HeldOutConfig(paths=[str(path)]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"wbe": 1, "code": 1}}, "data.weights.wbe names none of code, web"),
        ({"weights": {"web": 1}}, "lacks code"),
        ({"weights": {"web": -1, "code": 1}}, "data.weights.web must be"),
        ({"weights": {"web": float("nan"), "code": 1}}, "data.weights.web must be"),
        ({"weights": {"web": 0, "code": 0}}, "all 0"),
        ({"seq_len": 1}, "data.seq_len must be"),
        ({"seq_len": 100}, "source code gives no window of data.seq_len=100"),
        ({"dtype": "float32"}, "data.dtype must be"),
        ({"held_out": -1}, "data.held_out.windows must be"),
        ({"mix": "mix.txt"}, "data.sources and data.mix each name the shards"),
        ({"sources": {}}, "names no shards"),
        ({"sources": {"web": []}}, "data.sources.web is empty"),
        ({"vocab": None}, "set model.vocab_size"),
        ({"sources": {"web": ["shards/mistyped"]}, "vocab": None}, "mistyped does not exist"),
    ],
)
def test_impossible_settings_are_named(two_sources, settings, message):
    with pytest.raises(InputError, match=message):
        corpus_of(**{"sources": two_sources, **settings})


def test_one_window_cannot_be_both_trained_on_and_held_out(tmp_path):
    with pytest.raises(InputError, match="too few windows"):
        corpus_of(counting(tmp_path / "a.npy", 1000, 1), held_out=1)


def test_the_config_is_an_omegaconf_schema_and_makes_only_local_paths_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written = {
        "sources": {"a": ["x/*.npy", "s3://bucket/y"]},
        "weights": {"a": 2},
        "tokenizer": "owner/name",
        "held_out": {"mix": "val.txt", "mix_base": "https://example.org"},
    }
    config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(DataConfig), written)).absolute()
    assert config.sources == {"a": [f"{tmp_path}/x/*.npy", "s3://bucket/y"]}
    assert (config.held_out.mix, config.held_out.mix_base) == (f"{tmp_path}/val.txt", "https://example.org")
    assert config.tokenizer == "owner/name"
    (tmp_path / "owner/name").mkdir(parents=True)
    assert config.absolute().tokenizer == f"{tmp_path}/owner/name"
