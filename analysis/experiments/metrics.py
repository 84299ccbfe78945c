"""Reads a run's metrics.jsonl as columns. A long run logs millions of rows, so only the rows that matter are parsed."""

import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...train import metrics_file

Row = dict[str, Any]
#: The prefixes of what is measured now and then, as opposed to what training logs in every row.
MEASUREMENTS = ("val/", "eval/", "probe/", "attention/max_logit/", "routes/")
#: The training curves of a longer run are thinned to at most this many rows.
MOST_TRAINING_ROWS = 8192
#: It looks for a slash and then at the word before it, which is much faster than trying each word at each quote.
_HAS_MEASUREMENT = re.compile(
    rb"/(?:" + b"|".join(b'(?<="%s/)' % each.split("/")[0].encode() for each in MEASUREMENTS) + b")"
)
_PROGRESS = ("step", "tokens", "seconds", "flops_per_token")


class Columns:
    """The values of each key, and how far the run had come at each. A value that was not finite is NaN."""

    def __init__(self, rows: Iterable[Row], prefixes: tuple[str, ...]) -> None:
        self._progress: dict[str, array[float]] = {name: array("d") for name in _PROGRESS}
        self._columns: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("i"), array("d")))
        for index, row in enumerate(rows):
            for name, column in self._progress.items():
                column.append(row.get(name) or (math.nan if name == "flops_per_token" else 0))
            for key, value in row.items():
                if key.startswith(prefixes):
                    indices, values = self._columns[key]
                    indices.append(index)
                    values.append(math.nan if value is None else value)

    def keys(self, prefix: str) -> list[str]:
        return [key for key in self._columns if key.startswith(prefix)]

    def values(self, key: str) -> np.ndarray:
        return np.array(self._columns[key][1] if key in self._columns else [], dtype=float)

    def progress(self, name: str, key: str) -> np.ndarray:
        """Return the step, tokens, seconds or FLOPs per token of each row that has the key."""
        indices = np.array(self._columns[key][0] if key in self._columns else [], dtype=int)
        return np.asarray(self._progress[name])[indices]


def _parse(line: bytes, path: Path) -> Row:
    row = metrics_file.parse(path, line)
    if not (isinstance(row, dict) and "step" in row and set(map(type, row.values())) <= {int, float, type(None)}):
        raise InputError(f"{path} has a line that is not a row of numbers: {line[:80]!r}")
    return row


def read_measurements(path: Path) -> tuple[Columns, Row, int]:
    """Return every validation, score and probe, the last row, and the number of rows."""
    last, count = b"", 0

    def measured() -> Iterator[Row]:
        nonlocal last, count
        for last in metrics_file.lines(path):
            count += 1
            if _HAS_MEASUREMENT.search(last):
                yield _parse(last, path)

    columns = Columns(measured(), MEASUREMENTS)
    return columns, _parse(last, path) if last else {}, count


def read_training(path: Path, row_count: int) -> Columns:
    """Return the losses, gradient norm, learning rate and speed.

    In a long run, one row stands for a stretch of rows and has their highest main loss and gradient norm, so that a
    spike shows. The last row is kept as it is. Runs of one length get the same stretches, so seeds can be averaged.
    """
    stride = 1 << (max(row_count - 1, 0) // MOST_TRAINING_ROWS).bit_length()

    def thinned() -> Iterator[Row]:
        lines = metrics_file.lines(path)
        earlier = islice(lines, max(row_count - 1, 0))
        while stretch := list(islice(earlier, stride)):
            trained = next((line for line in reversed(stretch) if b'"loss/' in line), stretch[-1])
            row = _parse(trained, path)
            yield row | (_peaks(b"".join(stretch), row) if stride > 1 else {})
        yield from (_parse(line, path) for line in islice(lines, 1))

    return Columns(thinned(), ("loss/", "grad_norm", "lr", "tokens_per_s"))


def is_plotted_loss(key: str) -> bool:
    return key.startswith("loss/") and key not in ("loss/z", "loss/total")


def _peaks(text: bytes, row: Row) -> Row:
    """Find the highest value of the main loss and the gradient norm in these lines. NaN counts as the highest."""
    peaks = {}
    losses = ["loss/ntp"] if "loss/ntp" in row else filter(is_plotted_loss, row)  # A drafter has losses of its own.
    for key in row.keys() & {*losses, "grad_norm"}:
        # The search is faster when its first character is rare, so the opening quote is checked last.
        name = re.escape(json.dumps(key).encode()[1:])
        numbers = re.findall(rb'%s(?<="%s): ?(null|-?\d+\.?\d*(?:e[+-]?\d+)?)' % (name, name), text)
        peaks[key] = math.nan if b"null" in numbers else max(map(float, numbers), default=math.nan)
    return peaks
