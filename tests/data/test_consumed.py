"""What a branch reads and holds out, given what its ancestors have read. Every token's id says where it lies."""

import json
import pickle
import random
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
from data_shards import VOCAB, counting, first_windows

from ncp.data import unread
from ncp.data.config import DataConfig, HeldOutConfig, PairsConfig
from ncp.data.consumed import Consumed
from ncp.data.order import shuffled, shuffled_array
from ncp.data.pairs.pairs import Pairs
from ncp.data.shards import sources
from ncp.data.shards.corpus import Corpus
from ncp.errors import InputError


@pytest.fixture
def files(tmp_path):
    return [counting(tmp_path / f"{number}.npy", 1000 + 5000 * number, 60 + 25 * number) for number in range(4)]


def stage(inherited, shards, seed=0, seq_len=8, held_out=0, **settings):
    held_out = HeldOutConfig(windows=held_out) if isinstance(held_out, int) else held_out
    shards = shards if isinstance(shards, dict) else {"corpus": shards}
    config = DataConfig(sources=shards, seq_len=seq_len, held_out=held_out, **settings)
    return pickle.loads(pickle.dumps(Corpus(config, seed, VOCAB, inherited=inherited)))


def handed_on(dataset, rows):
    """Return what a branch inherits after so many rows, as it comes out of a manifest."""
    stored = json.loads(json.dumps(asdict(dataset.consumed(rows))))
    return replace(Consumed.from_dict(stored), position=0, tokens={})


def starts(corpus, count):
    return first_windows(corpus, count)[:, 0].tolist()


@pytest.mark.parametrize("windows", [1, 2, 17, 1000])
def test_the_permutation_of_arrays_is_that_of_single_windows_and_has_an_inverse(windows):
    order = shuffled_array(np.arange(windows), windows, 3, "web")
    assert order.tolist() == [shuffled(place, windows, 3, "web") for place in range(windows)]
    assert shuffled_array(order, windows, 3, "web", inverse=True).tolist() == list(range(windows))


def test_a_renamed_and_moved_source_continues_its_order(files, tmp_path, monkeypatch):
    parent = stage(None, {"web": files[:2]})
    copies = [str(shutil.copy(file, tmp_path / f"copy-{number}.npy")) for number, file in enumerate(files[:2])]
    monkeypatch.setattr(sources, "READ_THROUGH_BYTES", 0)  # as when a large source joins the mix
    branch = stage(handed_on(parent, 50), {"text": copies, "new": files[2:]}, weights={"text": 3, "new": 1})
    assert [start for start in starts(branch, 400) if start < 11_000] == starts(parent, 350)[50:]


@pytest.mark.parametrize("seed", range(12))
def test_no_window_comes_again_while_its_source_has_unread_ones(files, monkeypatch, seed):
    """The stages regroup the shards, and change the weights, the seed and the number of held-out windows."""
    monkeypatch.setattr(unread, "BLOCK", 16)
    dice, inherited, trained, held_out = random.Random(seed), None, set(), set()
    for _ in range(5):
        groups = {}
        for file in dice.sample(files, dice.randint(1, 4)):
            groups.setdefault(dice.choice("ab"), []).append(file)
        weights = {name: dice.randint(1, 4) for name in groups}
        corpus = stage(inherited, groups, dice.randint(0, 1), held_out=dice.choice([4, 6]), weights=weights)
        held_out |= set(corpus.held_out(0, 1).tokens[:, 0].tolist())
        count = dice.randint(1, 70)
        ids = {name: [np.fromfile(file, "uint16") for file in group] for name, group in groups.items()}
        for position, start in enumerate(starts(corpus, count)):
            if start in trained:  # The ends of the shards, which may be held out, need not have been read.
                source = ids[corpus.source_names[corpus.window(position).source]]
                assert {int(first) for each in source for first in each[:-51:8]} <= trained
            trained.add(start)
        assert not held_out & trained
        inherited = handed_on(corpus, count)


def test_a_shard_that_was_listed_twice_is_not_read_a_third_time_first(files, tmp_path):
    parent = stage(None, [files[0], str(shutil.copy(files[0], tmp_path / "copy.npy"))])
    read = set(starts(parent, 40))
    rest = starts(stage(handed_on(parent, 40), files[:1]), 60 - len(read))
    assert sorted([*read, *rest]) == list(range(1000, 1480, 8))


def test_another_length_has_a_fresh_order_and_the_first_length_continues_after_it(files):
    short = stage(None, files)
    long = stage(handed_on(short, 30), files, seq_len=16)
    assert starts(long, 20) != starts(stage(None, files, seq_len=16), 20)
    assert len(set(starts(long, long.rows))) == long.rows
    assert starts(stage(handed_on(long, 20), files), 30) == starts(short, 60)[30:]


@pytest.mark.parametrize(("seq_len", "windows", "length"), [(8, 40, 8), (4, 8, 4), (12, 8, 12), (64, 8, 8)])
def test_only_ends_that_no_ancestor_trained_on_are_held_out(files, seq_len, windows, length):
    parent = stage(None, files, held_out=8)
    branch = stage(handed_on(parent, parent.rows), files, seq_len=seq_len, held_out=windows)
    held_out = branch.held_out(0, 1).tokens
    assert len(held_out) and held_out.shape[1] == length
    assert not np.isin(held_out, first_windows(parent, parent.rows)).any()
    assert not np.isin([*held_out.flat, *parent.held_out(0, 1).tokens.flat], first_windows(branch, branch.rows)).any()


def test_a_branch_with_nothing_new_to_hold_out_is_refused(files):
    inherited = handed_on(stage(None, files[:2]), 1000)
    with pytest.raises(InputError, match=r"trained on the text that this run would hold out.*held_out\.paths"):
        stage(inherited, files[:2], held_out=4)
    with pytest.raises(InputError, match=r"trained on all the shards of held-out source held_out, such as .*0\.npy"):
        stage(inherited, files[3:], held_out=HeldOutConfig(paths=files[:1]))
    named = stage(inherited, files[3:], held_out=HeldOutConfig(paths=files[:3]))
    assert named.held_out(0, 1).tokens.min() == 11_000


def test_pairs_that_were_trained_on_are_neither_read_first_nor_held_out(tokenizer_file, tmp_path):
    def pairs_of(count, windows, inherited=None):
        rows = ({"prompt": f"What is {n} squared?", "response": f" It is {n * n}."} for n in range(count))
        (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        own = {"own": PairsConfig([str(tmp_path / "pairs.jsonl")])}
        config = DataConfig(pairs=own, seq_len=48, held_out=HeldOutConfig(windows=windows))
        return pickle.loads(pickle.dumps(Pairs(config, 0, None, str(tokenizer_file), inherited=inherited)))

    def read(pairs, count):
        return list(map(tuple, first_windows(pairs, count).tolist()))

    parent = pairs_of(100, 2)
    assert read(pairs_of(100, 2, handed_on(parent, 60)), 100) == read(parent, 160)[60:]
    grown = pairs_of(200, 10, handed_on(parent, 60))
    held_out = list(map(tuple, grown.held_out(0, 1).tokens.tolist()))
    assert len(held_out) == 10 and len({*read(parent, 60), *held_out, *read(grown, 130)}) == 200
