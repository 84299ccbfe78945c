"""Shards whose every window says where it came from, and plain readers to compare the loader with."""

import json
import struct
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np

from ncp.data.config import DataConfig, HeldOutConfig
from ncp.data.shards.corpus import Corpus

VOCAB = 50_000
SEQ_LEN = 8


def write_raw(path, ids, dtype="uint16"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.asarray(ids, dtype).tofile(path)
    return str(path)


def counting(path, first, windows, tail=3):
    """Consecutive ids from `first`, so that a window is known by its first id."""
    return write_raw(path, np.arange(first, first + windows * SEQ_LEN + tail))


def random_ids(count, vocab=VOCAB, seed=0):
    return np.random.default_rng(seed).integers(0, vocab, count)


def write_megatron(stem, documents, dtype):
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    header = struct.pack("<QBQQ", 1, {"int32": 4, "uint16": 8}[dtype], len(lengths), len(lengths) + 1)
    body = lengths.tobytes() + offsets.tobytes() + np.arange(len(lengths) + 1, dtype="<i8").tobytes()
    Path(f"{stem}.idx").write_bytes(b"MMIDIDX\0\0" + header + body)
    return write_raw(f"{stem}.bin", np.concatenate(documents), dtype)


def corpus_of(*paths, seed=0, vocab=VOCAB, held_out=0, seq_len=SEQ_LEN, **settings):
    """`held_out` is a number of windows, or a whole HeldOutConfig."""
    held_out = HeldOutConfig(windows=held_out) if isinstance(held_out, int) else held_out
    config = DataConfig(paths=[str(path) for path in paths], seq_len=seq_len, held_out=held_out, **settings)
    return Corpus(config, seed, vocab)


def take(corpus, batches, batch_size, position=0, rank=0, world=1):
    with closing(corpus.batches(position, batch_size, rank, world)) as stream:
        return list(islice(stream, batches))


def first_windows(corpus, count, position=0):
    return take(corpus, 1, count, position)[0].tokens


def as_sorted_rows(tokens):
    return sorted(map(tuple, np.asarray(tokens).tolist()))


def cut(ids, seq_len=SEQ_LEN):
    """The plain definition of a file's windows."""
    return np.asarray(ids)[: len(ids) // seq_len * seq_len].reshape(-1, seq_len)


def shard_bytes(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(Path(folder).rglob("*.npy"))}


def documents_in(folder, held_out=False):
    """The texts in a tokenized folder, read with NumPy and the tokenizers library alone."""
    from tokenizers import Tokenizer

    manifest = json.loads((folder / "manifest.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = []
    for path in sorted((folder / "held-out" if held_out else folder).glob("*.npy")):
        ids = np.fromfile(path, manifest["dtype"])
        assert ids[-1] == manifest["eos_id"]
        pieces = np.split(ids, np.flatnonzero(ids == manifest["eos_id"]) + 1)[:-1]
        texts += [tokenizer.decode(piece[:-1].tolist(), skip_special_tokens=False) for piece in pieces]
    return texts
