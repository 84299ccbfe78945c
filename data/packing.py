"""Lays documents out in a row so that each starts on a chunk's border, with padding after the one before."""

import numpy as np


def aligned_starts(lengths: np.ndarray, chunk: int) -> np.ndarray:
    """Where each document starts, and where another would. At least one token of padding follows each."""
    return np.concatenate([[0], np.cumsum((lengths // chunk + 1) * chunk)])


def aligned_places(lengths: np.ndarray, chunk: int) -> np.ndarray:
    """The place of each token of these documents."""
    shifts = aligned_starts(lengths, chunk)[:-1] - (np.cumsum(lengths) - lengths)
    return np.arange(lengths.sum()) + np.repeat(shifts, lengths)


def pack_windows(windows: np.ndarray, eos_id: int, chunk: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows, and which of their tokens are real. Padding displaces the last tokens of a window."""
    length = windows.shape[1]
    tokens, real = np.full_like(windows, eos_id), np.zeros(windows.shape, bool)
    for row, window in enumerate(windows):
        places = aligned_places(np.diff(np.flatnonzero(window[:-1] == eos_id) + 1, prepend=0, append=length), chunk)
        places = places[places < length]
        tokens[row, places], real[row, places] = window[: len(places)], True
    return tokens, real


def document_spans(real: np.ndarray) -> np.ndarray:
    """[documents, 3]: the row of each run of real tokens, its start and its end."""
    rows, edges = np.nonzero(np.diff(real, prepend=False, append=False))
    return np.stack([rows[::2], edges[::2], edges[1::2]], 1)
