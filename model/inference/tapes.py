"""Storage for rows that grow, each at its own pace: all of their past, or only its recent part."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

#: Positions kept beyond a reach, so that rolling back by as many costs nothing.
MARGIN = 64
#: Positions added between two moves of what is kept.
SLACK = 256
#: Storage doubles, but by no more places than this.
MOST_GROWTH = 4096


class Tape:
    """Values [B, place, ...] that read as zeros until written, in storage that grows as needed."""

    def __init__(self) -> None:
        self.values = torch.empty(0, 0)

    def reserve(self, like: Tensor, length: int, most: int | None = None) -> None:
        held = self.values.shape[1]
        if held < length:
            wanted = min(2 * held, most or held + MOST_GROWTH)
            grown = like.new_zeros(len(like), max(length, wanted), *like.shape[2:])
            if held:
                grown[:, :held] = self.values
            self.values = grown

    def write(self, places: Tensor, values: Tensor, end: int, most: int | None = None) -> None:
        self.reserve(values, end, most)
        self.values[_rows(places), places] = values

    def select(self, rows: Sequence[int]) -> None:
        if self.values.numel():
            self.values = self.values[list(rows)]

    def read(self, places: Tensor) -> Tensor:
        """Places past the storage belong to padding, and get any value."""
        return self.values[_rows(places), places.clamp(max=self.values.shape[1] - 1)]


def _rows(places: Tensor) -> Tensor:
    return torch.arange(len(places), device=places.device)[:, None]


def positions_from(starts: Sequence[int], count: int, device: torch.device) -> Tensor:
    return torch.tensor(starts, device=device)[:, None] + torch.arange(count, device=device)


class Recent:
    """Tapes that need only the `reach` positions before each row's next one, or with None all of them."""

    def __init__(self, batch: int, reach: int | None) -> None:
        self.reach, self.tapes = reach, defaultdict[object, Tape](Tape)
        #: Of each row: the position at place 0.
        self.offsets = [0] * batch
        self.room: int | None = None

    def seek(self, starts: Sequence[int], positions: Tensor) -> None:
        """The next values of row b are for positions[b], which count up from starts[b]."""
        count, firsts = positions.shape[1], [start - offset for start, offset in zip(starts, self.offsets, strict=True)]
        if self.reach is not None:
            kept = self.reach + MARGIN
            self.room = kept + max(count, SLACK)
            if max(firsts) + count > self.room:
                shifts = [max(first - kept, 0) for first in firsts]
                for tape in self.tapes.values():
                    tape.values = tape.read(positions_from(shifts, kept, positions.device))
                self.offsets = [offset + shift for offset, shift in zip(self.offsets, shifts, strict=True)]
                firsts = [min(first, kept) for first in firsts]
        self.places = positions_from(firsts, count, positions.device) if any(self.offsets) else positions
        self.first, self.end = min(firsts), max(firsts) + count

    def write(self, name: object, values: Tensor) -> Tape:
        tape = self.tapes[name]
        tape.write(self.places, values, self.end, self.room)
        return tape

    def read(self, name: object, positions: Tensor) -> Tensor:
        if any(self.offsets):
            positions = positions - torch.tensor(self.offsets, device=positions.device)[:, None]
        return self.tapes[name].read(positions)

    def can_go_on_from(self, starts: Sequence[int]) -> bool:
        pairs = zip(starts, self.offsets, strict=True)
        return all(offset == 0 or start - (self.reach or 0) >= offset for start, offset in pairs)

    def select(self, rows: Sequence[int]) -> None:
        self.offsets = [self.offsets[row] for row in rows]
        for tape in self.tapes.values():
            tape.select(rows)
