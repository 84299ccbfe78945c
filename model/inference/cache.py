"""What decoding remembers: keys and values of all three stacks, open chunks and forecasts.

Everything is stored by its position in its own row. So rows may differ in length, what padding wrote lies past a row's
end until real tokens overwrite it, and rolling back is only a change of length. Only full-attention layers keep all
of the past.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from ...kernels.attention import attention, masked_attention, visible
from ...settings import require
from ..block import Attend
from ..concepts import ConceptModel, Signals
from ..network import LanguageModel
from ..stack import States, Taps
from .tapes import Recent, Tape, positions_from

#: The most tokens of a row that one pass reads. Its activations and masks are no larger for a longer prompt.
PIECE = 1024


class StackCache:
    def __init__(self) -> None:
        #: The keys and values of the layers that have each window.
        self.by_window: dict[int | None, Recent] = {}

    def seek(self, starts: Sequence[int], count: int, device: torch.device) -> None:
        """The next `count` states of row b sit at starts[b] onwards."""
        self.starts, self.positions = starts, positions_from(starts, count, device)
        self.is_few = self.positions.numel() <= 64
        self.masks: dict[int | None, Tensor | None] = {}

    def attend(self, layer: int) -> Attend:
        return partial(self._attend, layer)

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        if window not in self.by_window:
            self.by_window[window] = Recent(len(query), window)
        held, is_first = self.by_window[window], window not in self.masks
        if is_first:
            held.seek(self.starts, self.positions)
            self.masks[window] = None
        tapes = held.write((layer, "keys"), key), held.write((layer, "values"), value)
        if held.end == query.shape[1]:  # nothing came before
            return attention(query, key, value, window)
        start = 0 if window is None else max(held.first - window, 0)
        if is_first and held.end - held.first > 1:
            reach = torch.arange(start, held.end, device=query.device)
            self.masks[window] = visible(held.places, reach, window)[:, None]
        key, value = (tape.values[:, start : held.end] for tape in tapes)
        return masked_attention(query, key, value, self.masks[window])


class Cache:
    """The `SequenceView` of rows that grow: for `LanguageModel.extend`, without gradients."""

    def __init__(self, batch: int) -> None:
        self.lengths, self._tokens = [0] * batch, Tape()
        self._forget_states()

    def _forget_states(self) -> None:
        self.encoder, self.concept_stack, self.decoder = StackCache(), StackCache(), StackCache()
        #: The encoder's states of the open chunk; None before the first pass, and in a plain model.
        self._encoded: Recent | None = None
        self._has_states = False

    def stores(self) -> Iterator[tuple[Recent, list[int]]]:
        """Each, with the positions that its rows go on from."""
        for stack in self.encoder, self.decoder:
            yield from ((each, self.lengths) for each in stack.by_window.values())
        if self._encoded is not None:
            done = [length // self._chunk for length in self.lengths]
            yield from ((each, done) for each in self.concept_stack.by_window.values())
            yield from ((self._encoded, self.lengths), (self._signals, [each + 1 for each in done]))

    def roll_back(self, lengths: Sequence[int]) -> None:
        """Forgets all but the first lengths[b] tokens of each row.

        If a window has moved on too far for that, the next pass first reads the rows again.
        """
        if not all(0 <= new <= old for new, old in zip(lengths, self.lengths, strict=True)):
            raise ValueError(f"cannot roll rows of {self.lengths} tokens back to {list(lengths)}")
        self.lengths = list(lengths)
        if not all(store.can_go_on_from(starts) for store, starts in self.stores()):
            self._forget_states()

    def select(self, rows: Sequence[int]) -> None:
        """Goes on with these rows, in this order. A row may be named several times."""
        self.lengths = [self.lengths[row] for row in rows]
        self._tokens.select(rows)
        for store, _ in self.stores():
            store.select(rows)

    def read(
        self, model: LanguageModel, tokens: Tensor, counts: Sequence[int] | None, taps: Taps | None = None
    ) -> Iterator[Tensor]:
        """Appends the first counts[b] tokens of each row, and yields the hidden states of each piece of them."""
        batch, width = tokens.shape
        counts = [width] * batch if counts is None else counts
        if not len(counts) == len(self.lengths) == batch or not all(0 <= count <= width for count in counts):
            raise ValueError(f"cannot add {list(counts)} of {batch} x {width} tokens to {len(self.lengths)} rows")
        if any(self.lengths) and not self._has_states:
            lengths, self.lengths = self.lengths, [0] * batch
            for _ in self.read(model, self._tokens.values[:, : max(lengths)].clone(), lengths):
                pass
        tapped = []
        for start in range(0, max(width, 1), PIECE):
            piece = tokens[:, start : start + PIECE]
            self._advance(piece, [min(max(count - start, 0), PIECE) for count in counts])
            tapped.append(own := taps if taps is None or width <= PIECE else Taps(taps.layers))
            yield model.hidden(model.embed(piece), own, self)[0]
        if taps is not None and width > PIECE:
            taps.join(tapped)  # type: ignore[arg-type]

    def _advance(self, tokens: Tensor, counts: Sequence[int]) -> None:
        self._starts, self._has_states, width = self.lengths, True, tokens.shape[1]
        self.lengths = [start + count for start, count in zip(self._starts, counts, strict=True)]
        self.encoder.seek(self._starts, width, tokens.device)
        self.decoder.seek(self._starts, width, tokens.device)
        self._tokens.write(self.decoder.positions, tokens, max(self._starts) + width)

    def concepts(self, concept_model: ConceptModel, encoded: States) -> tuple[None, Signals]:
        """Runs the concept stack on the chunks that the new tokens complete, if there are any."""
        chunk, device = concept_model.config.chunk, encoded.final.device
        if self._encoded is None:
            self._encoded, self._signals = Recent(len(self.lengths), chunk), Recent(len(self.lengths), 1)
            self._chunk = chunk
            kinds = 1 + concept_model.config.concept_layers * concept_model.stack.keeps_raw
            # Entry 0 stays zero, for the positions before the first whole chunk.
            self._signals.tapes["all"].reserve(encoded.final[:, :, None].expand(-1, -1, kinds, -1), 1)
        self._encoded.seek(self._starts, self.encoder.positions)
        # The last raw output is read by the decoder only, and never pooled.
        self._encoded.write("all", torch.stack([encoded.final, *encoded.raw[:-1]], 2))
        done = [start // chunk for start in self._starts]
        fresh = max(length // chunk - before for length, before in zip(self.lengths, done, strict=True))
        if fresh:
            tokens = positions_from([before * chunk for before in done], fresh * chunk, device)
            final, *raw = self._encoded.read("all", tokens).unbind(2)
            self.concept_stack.seek(done, fresh, device)
            new = concept_model(States(final, [*raw, final]), self.concept_stack).signals
            self._signals.seek([each + 1 for each in done], self.concept_stack.positions + 1)
            self._signals.write("all", torch.stack([new.forecast, *new.raw], 2))
        forecast, *raw = self._signals.read("all", (self.decoder.positions + 1) // chunk).unbind(2)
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
