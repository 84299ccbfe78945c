"""Loss, perplexity and bits per byte over passages, with the concept probes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ...model.losses import Labels
from ...model.network import LanguageModel
from ...settings import require
from ...train.monitoring.probes import Donors, donor_places, probe
from ...train.objective import Sequences
from .answers import batches
from .passages import Passage
from .worker_pool import WorkerPool

#: The probes take four more passes, on one rank, so beyond a run's own set they see only the first passages.
PROBE_PASSAGES, PROBE_TOKENS = 256, 1 << 19
#: Passages are sorted by length within this many batches.
SORTED_BATCHES = 16
#: The loss by position is given for up to this many earlier tokens, and then for each doubling of them.
FIRST_SPAN, SPANS = 16, 24


def _sequences(passages: Sequence[Passage]) -> Sequences:
    width = max(len(each.tokens) for each in passages)
    tokens = torch.from_numpy(np.stack([np.pad(each.tokens, (0, width - len(each.tokens))) for each in passages]))
    firsts, ends = torch.tensor([(each.first, len(each.tokens)) for each in passages]).T[..., None]
    places = torch.arange(width)
    return Sequences(tokens, Labels.of(tokens, places < ends, places >= firsts))


def _sums(passages: list[Passage], model: LanguageModel) -> list[list[float]]:
    """For each passage: its unit, its loss and tokens, the loss and bytes of its text, and the first two by span."""
    losses = model(*_sequences(passages).to(model.head.weight.device)[:2]).ntp.cpu().double().numpy()
    found = []
    for each, row in zip(passages, losses, strict=True):
        row = row[each.first - 1 : len(each.tokens) - 1]
        of_text = row if each.textless is None else row[~each.textless]
        spans = np.searchsorted(FIRST_SPAN << np.arange(SPANS - 1), np.arange(each.first, len(each.tokens)))
        by_span = *np.bincount(spans, row, SPANS), *np.bincount(spans, None, SPANS)
        size = math.nan if each.bytes is None else each.bytes
        found.append([each.unit, row.sum(), len(row), of_text.sum(), size, *by_span])
    return found


def _probes(passages: list[Passage], batch_tokens: int, model: LanguageModel) -> dict[str, float]:
    others = [passages[place].tokens for place in donor_places([0] * len(passages))]
    groups = list(batches([len(each.tokens) for each in passages], batch_tokens))
    parts = [_sequences([passages[place] for place in group]) for group in groups]
    donors = [
        torch.from_numpy(np.stack([np.resize(others[place], part.tokens.shape[1]) for place in group]))
        for group, part in zip(groups, parts, strict=True)
    ]
    ones = (torch.ones(len(each), dtype=torch.int64) for each in donors)
    return probe(
        model, parts, [Donors(each, one * len(passages) > 1, one - 1) for each, one in zip(donors, ones, strict=True)]
    )


def _in_batches(passages: Iterable[Passage], batch_tokens: int) -> Iterator[list[Passage]]:
    rest = iter(passages)
    while True:
        held, room = [], SORTED_BATCHES * batch_tokens
        while room > 0 and (each := next(rest, None)) is not None:
            held.append(each)
            room -= len(each.tokens)
        if not held:
            return
        for group in batches([len(each.tokens) for each in held], batch_tokens):
            yield [held[place] for place in group]


def _summed_by_unit(rows: np.ndarray) -> np.ndarray:
    """Add up the rows of `_sums` that have the same unit, since a long document has very many."""
    units, places = np.unique(rows[:, 0], return_inverse=True)
    totals = np.zeros((len(units), rows.shape[1]))
    np.add.at(totals, places, rows)
    totals[:, 0] = units
    return totals


def _ratio(tops: np.ndarray, bottoms: np.ndarray) -> tuple[float, float]:
    """The ratio of the sums, and its standard error if the units are independent."""
    if not (total := bottoms.sum()):
        return math.nan, math.nan
    ratio, count = tops.sum() / total, len(tops)
    spread = np.square(tops - ratio * bottoms).sum() * count / (count - 1) if count > 1 else math.nan
    return ratio, math.sqrt(spread) / total


def measure(
    name: str, passages: Iterable[Passage], workers: WorkerPool, batch_tokens: int, probes_all: bool = False
) -> dict[str, Any]:
    """Figures that do not exist, or are not finite, are None."""
    sample: list[Passage] = []

    def sampled() -> Iterator[Passage]:
        room = PROBE_TOKENS
        for each in passages:
            if probes_all or (room > 0 and len(sample) < PROBE_PASSAGES):
                sample.append(each)
                room -= len(each.tokens)
            yield each

    jobs = (partial(_sums, batch) for batch in _in_batches(sampled(), batch_tokens))
    sums = [_summed_by_unit(np.array(rows)) for rows in workers.map(jobs, name)]
    require(sums, f"{name} holds nothing to predict")
    _, nats, tokens, text_nats, text_bytes, *by_span = _summed_by_unit(np.concatenate(sums)).T
    loss, loss_error = _ratio(nats, tokens)
    require(math.isfinite(loss), f"the loss on {name} is not finite: the model's training diverged")
    bits, bits_error = _ratio(text_nats / math.log(2), text_bytes)
    (probes,) = workers.map([partial(_probes, sample, batch_tokens)], "probes", 1)

    def finite(values: dict[str, float]) -> dict[str, float | None]:
        return {key: float(value) if math.isfinite(value) else None for key, value in values.items()}

    figures = {"loss": loss, "loss_stderr": loss_error, "perplexity": math.exp(loss) if loss < 700 else math.nan}
    figures |= {"bits_per_byte": bits, "bits_per_byte_stderr": bits_error}
    counts = {"tokens": int(tokens.sum()), "bytes": int(np.nan_to_num(text_bytes.sum())) or None}
    by_position = [
        {"from": (FIRST_SPAN << span) // 2 + 1 if span else 1, "to": FIRST_SPAN << span, "tokens": int(seen.sum())}
        | finite(dict(zip(("loss", "loss_stderr"), _ratio(total[seen > 0], seen[seen > 0]), strict=True)))
        for span, (total, seen) in enumerate(zip(by_span[:SPANS], by_span[SPANS:], strict=True))
        if seen.any()
    ]
    return {**counts, **finite(figures), "by_position": by_position, "probes": finite(probes)}
