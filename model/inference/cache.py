"""What decoding remembers: keys and values of all three stacks, open chunks and forecasts.

Everything is stored by its position in its own row. So rows may differ in length, what padding wrote
lies past a row's end until real tokens overwrite it, and rolling back is only a change of length.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from weakref import WeakSet

import torch
from torch import Tensor

from ...kernels.attention import attention, masked_attention, visible
from ...settings import require
from ..block import Attend
from ..concepts import ConceptModel, Signals
from ..network import LanguageModel
from ..stack import States


class Tape:
    """Values [B, position, ...] that read as zeros until written, in storage that doubles as needed."""

    def __init__(self) -> None:
        self.values = torch.empty(0, 0)

    def reserve(self, like: Tensor, length: int) -> None:
        held = self.values.shape[1]
        if held < length:
            grown = like.new_zeros(len(like), max(length, 2 * held), *like.shape[2:])
            if held:
                grown[:, :held] = self.values
            self.values = grown

    def write(self, positions: Tensor, values: Tensor, end: int) -> None:
        self.reserve(values, end)
        self.values[_rows(positions), positions] = values

    def select(self, rows: Sequence[int]) -> None:
        if self.values.numel():
            self.values = self.values[list(rows)]

    def read(self, positions: Tensor) -> Tensor:
        """Positions past the storage belong to padding, and get any value."""
        return self.values[_rows(positions), positions.clamp(max=self.values.shape[1] - 1)]


def _rows(positions: Tensor) -> Tensor:
    return torch.arange(len(positions), device=positions.device)[:, None]


def positions_from(starts: Sequence[int], count: int, device: torch.device) -> Tensor:
    return torch.tensor(starts, device=device)[:, None] + torch.arange(count, device=device)


class StackCache:
    def __init__(self) -> None:
        self.tapes: dict[int, tuple[Tape, Tape]] = defaultdict(lambda: (Tape(), Tape()))

    def seek(self, starts: Sequence[int], count: int, device: torch.device) -> None:
        """The next `count` states of row b sit at starts[b] onwards."""
        self.positions = positions_from(starts, count, device)
        self.is_few = self.positions.numel() <= 64
        self.first, self.end = min(starts), max(starts) + count
        self.masks: dict[int | None, Tensor | None] = {}

    def attend(self, layer: int) -> Attend:
        return partial(self._attend, *self.tapes[layer])

    def _attend(
        self, keys: Tape, values: Tape, query: Tensor, key: Tensor, value: Tensor, window: int | None
    ) -> Tensor:
        keys.write(self.positions, key, self.end)
        values.write(self.positions, value, self.end)
        if self.end == query.shape[1]:  # nothing came before
            return attention(query, key, value, window)
        start = 0 if window is None else max(self.first - window, 0)
        if window not in self.masks:
            reach = torch.arange(start, self.end, device=query.device)
            sees_all = self.end - self.first == 1
            self.masks[window] = None if sees_all else visible(self.positions, reach, window)[:, None]
        key, value = (tape.values[:, start : self.end] for tape in (keys, values))
        return masked_attention(query, key, value, self.masks[window])


class Cache:
    """The `SequenceView` of rows that grow: for `LanguageModel.extend`, without gradients."""

    def __init__(self, batch: int) -> None:
        self.lengths = [0] * batch
        self.encoder, self.concept_stack, self.decoder = StackCache(), StackCache(), StackCache()
        self._encoded, self._signals = Tape(), Tape()

    def roll_back(self, lengths: Sequence[int]) -> None:
        """Forgets all but the first lengths[b] tokens of each row."""
        if not all(0 <= new <= old for new, old in zip(lengths, self.lengths, strict=True)):
            raise ValueError(f"cannot roll rows of {self.lengths} tokens back to {list(lengths)}")
        self.lengths = list(lengths)

    def select(self, rows: Sequence[int]) -> None:
        """Goes on with these rows, in this order. A row may be named several times."""
        self.lengths = [self.lengths[row] for row in rows]
        pairs = [pair for stack in (self.encoder, self.concept_stack, self.decoder) for pair in stack.tapes.values()]
        for tape in chain(*pairs, (self._encoded, self._signals)):
            tape.select(rows)

    def advance(self, tokens: Tensor, counts: Sequence[int] | None) -> None:
        batch, width = tokens.shape
        counts = [width] * batch if counts is None else counts
        if not len(counts) == len(self.lengths) == batch or not all(0 <= count <= width for count in counts):
            raise ValueError(f"cannot add {list(counts)} of {batch} x {width} tokens to {len(self.lengths)} rows")
        self._starts = self.lengths
        self.lengths = [start + count for start, count in zip(self._starts, counts, strict=True)]
        self.encoder.seek(self._starts, width, tokens.device)
        self.decoder.seek(self._starts, width, tokens.device)

    def concepts(self, concept_model: ConceptModel, encoded: States) -> tuple[None, Signals]:
        """Runs the concept stack on the chunks that the new tokens complete, if there are any."""
        chunk, device = concept_model.config.chunk, encoded.final.device
        # The last raw output is read by the decoder only, and never pooled.
        self._encoded.write(
            self.encoder.positions, torch.stack([encoded.final, *encoded.raw[:-1]], 2), self.encoder.end
        )
        done = [start // chunk for start in self._starts]
        fresh = max(length // chunk - before for length, before in zip(self.lengths, done, strict=True))
        if fresh:
            tokens = positions_from([before * chunk for before in done], fresh * chunk, device)
            final, *raw = self._encoded.read(tokens).unbind(2)
            self.concept_stack.seek(done, fresh, device)
            new = concept_model(States(final, [*raw, final]), self.concept_stack).signals
            # Entry 0 stays zero, for the positions before the first whole chunk.
            self._signals.write(
                self.concept_stack.positions + 1, torch.stack([new.forecast, *new.raw], 2), self.concept_stack.end + 1
            )
        elif not self._signals.values.numel():
            kinds = 1 + concept_model.config.concept_layers * concept_model.stack.keeps_raw
            self._signals.reserve(encoded.final[:, :, None].expand(-1, -1, kinds, -1), 1)
        forecast, *raw = self._signals.read((self.decoder.positions + 1) // chunk).unbind(2)
        return None, Signals(forecast, raw, 1)


_checked: WeakSet[LanguageModel] = WeakSet()


@torch.no_grad()
def refuse_uncacheable(model: LanguageModel) -> None:
    """A part that mixes positions by itself, as a convolution does, would see only the new ones."""
    if not model.config.parts or model in _checked:
        return
    tokens = torch.arange(3 * model.config.chunk, device=model.embed.weight.device)[None] % model.config.vocab
    cache, whole = Cache(1), model.hidden(model.embed(tokens))[0].float()
    stepwise = torch.cat([model.extend(cache, token) for token in tokens.split(1, 1)], 1)
    tolerance = 0.1 if stepwise.dtype == torch.bfloat16 else 1e-3
    names = ", ".join(part.class_name for part in model.config.parts.values())
    require(
        not (stepwise - whole).norm() > tolerance * whole.norm(),
        f"this model cannot generate, as its results differ with a cache: {names} may mix positions only by `attend`",
    )
    _checked.add(model)
