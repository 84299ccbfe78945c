"""Shards of short documents, and the plain definition of what masks make of a window."""

import numpy as np
from runs import VOCAB

EOS = 0
MASKED = {"data.mask_documents": True, "data.eos_id": EOS, "data.seq_len": 42}


def write_documents(folder, tokens=6000, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    chance = np.random.default_rng(seed)
    for part in range(2):
        ids = np.cumsum(chance.choice([1, 2, 5], tokens // 2, p=[0.8, 0.1, 0.1])) % (VOCAB - 1) + 1
        ids[chance.random(len(ids)) < 0.07] = EOS
        ids.astype("<u2").tofile(folder / f"part-{part}.npy")
    return folder


def documents_of(window, chunk, eos=EOS):
    """The documents that stay in a row, one token at a time."""
    documents, place = [[]], 0
    for token in window:
        if place >= len(window):
            break
        documents[-1].append(int(token))
        place += 1
        if token == eos:
            documents.append([])
            place += chunk - place % chunk
    return [each for each in documents if each]
