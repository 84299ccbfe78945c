"""The one order of training windows: a function of seed and position, in constant memory.

Only whole numbers and BLAKE2 go into it, so it is the same on every machine and with every NumPy.
"""

import functools
import hashlib
import math
import struct
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

#: Raised whenever the same recipe would read other windows, so that older runs refuse to resume.
ORDER_VERSION = 1

_ROUNDS = 6
_MASK = (1 << 64) - 1


class Interleaving:
    """Deals positions out to sources in proportion to their weights.

    The sources are halved again and again, and each split sends its positions left or right as a line is
    drawn on pixels. So a source's count at any position has a closed form, is off its exact share by at most
    half a window for each halving, and is exact whenever all the shares are whole numbers.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        whole = [int(weight * scale) for weight in exact]
        common = math.gcd(*whole)
        self.weights = [weight // common for weight in whole]
        self._sums = [0, *accumulate(self.weights)]

    def locate(self, position: int) -> tuple[int, int]:
        """The source at this position, and how many windows it has given before."""
        low, high = 0, len(self.weights)
        while high - low > 1:
            middle = (low + high) // 2
            left = self._sent_left(position, low, middle, high)
            if self._sent_left(position + 1, low, middle, high) > left:
                position, high = left, middle
            else:
                position, low = position - left, middle
        return low, position

    def counts(self, position: int) -> list[int]:
        """Windows of each source among the first `position`."""

        def split(positions: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [positions]
            middle = (low + high) // 2
            left = self._sent_left(positions, low, middle, high)
            return split(left, low, middle) + split(positions - left, middle, high)

        return split(position, 0, len(self.weights))

    def _sent_left(self, positions: int, low: int, middle: int, high: int) -> int:
        left, total = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
        return (2 * positions * left + total) // (2 * total)


def shuffled(drawn: int, windows: int, seed: int, source: str) -> int:
    """The window that a source gives after `drawn` others: each epoch is a new permutation of them all.

    A Feistel network permutes a square of side ceil(sqrt(windows)); results past the end go through again.
    """
    epoch, index = divmod(drawn, windows)
    keys = _round_keys(seed, source, epoch)
    side = math.isqrt(windows - 1) + 1
    while True:
        left, right = divmod(index, side)
        for key in keys:
            left, right = right, (left + _mixed(right, key)) % side
        index = left * side + right
        if index < windows:
            return index


def shuffled_array(places: np.ndarray, windows: int, seed: int, source: str, inverse: bool = False) -> np.ndarray:
    """Apply `shuffled` to many places of the first epoch. With `inverse`, return the places of these windows."""
    keys = _round_keys(seed, source, 0)
    side = math.isqrt(windows - 1) + 1
    result, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = np.divmod(result[pending], np.uint64(side))
        for key in reversed(keys) if inverse else keys:
            if inverse:
                left, right = (right + side - _mixed(left, key) % side) % side, left
            else:
                left, right = right, (left + _mixed(right, key)) % side
        result[pending] = left * side + right
        pending = pending[result[pending] >= windows]
    return result.astype(np.int64)


def _mixed(half: Any, key: int) -> Any:
    """The round function of the Feistel network, for a Python integer or an array of unsigned 64-bit integers."""
    mixed = (half + key) * 0x9E3779B97F4A7C15 & _MASK
    return ((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK) >> 32


@functools.lru_cache(maxsize=4096)
def _round_keys(seed: int, source: str, epoch: int) -> tuple[int, ...]:
    digest = hashlib.blake2b(f"{seed}/{epoch}/{source}".encode(), digest_size=8 * _ROUNDS).digest()
    return struct.unpack(f"<{_ROUNDS}Q", digest)
