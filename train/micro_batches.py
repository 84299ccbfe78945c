"""Cuts a rank's share of a batch into micro-batches, and adds up their gradients."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.dataset import Batch, DataSet
from ..data.packing import aligned_places
from ..kernels.cross_entropy import IGNORE
from ..model.context_parallel import Piece
from ..model.losses import Labels
from .config import TrainConfig
from .distributed.ranks import Ranks
from .distributed.sharding import micro_batch
from .objective import Objective, Sequences
from .recipe import TrainRecipe

#: A micro-batch of padded rows is cut to one of these eighths of its length: few, as each is compiled on its own.
EIGHTHS = (1, 2, 3, 4, 6, 8)
#: Rows are packed if that leaves at most this share of their tokens, which pays for the slower attention.
PACKED_SHARE = 0.9


class Split(NamedTuple):
    """This rank's part of a global batch."""

    micro_batches: list[Sequences]
    #: The objective's counts: this rank's own, until `among` gives those of all.
    counts: list[float]
    #: The same for what document masks take from the run's counts.
    masked: Sequence[float] = ()

    def among(self, totals: list[float]) -> "Split":
        counts, masked = totals[: len(self.counts)], totals[len(self.counts) :]
        return Split(self.micro_batches, [max(total, 1) for total in counts], masked)


def micro_batch_rows(config: TrainConfig, world: int) -> tuple[int, int]:
    """How many micro-batches make a step, and the rows of each. A size of `auto` must have been settled."""
    share = config.rows_a_rank(world)
    micro_batches = -(-share // int(config.micro_batch_size or share))
    return micro_batches, -(-share // micro_batches)


def _rounded_up(length: int, piece: Piece | None, chunk: int) -> int:
    """So that the ranks which share a row get as many whole chunks each."""
    return length if piece is None else length + -length % (chunk * piece.degree)


def split(
    batch: Batch, micro_batches: int, rows: int, objective: Objective, piece: Piece | None = None, chunk: int = 1
) -> Split:
    """Every rank runs as many micro-batches, of the same size: FSDP needs the first, and compiled blocks the second.

    A rank with too few rows adds padding, which no loss counts. Of the ranks that share rows, the first counts them.
    """
    count, length = batch.tokens.shape
    lack = (0, _rounded_up(length, piece, chunk) - length, 0, micro_batches * rows - count)
    tokens, real, counted = (F.pad(torch.from_numpy(each), lack) for each in (batch.tokens, *batch.masks()))
    whole = Sequences(tokens, Labels.of(tokens, real, counted), None if batch.real is None else real, piece)
    return Split(whole.split(rows), [each * (piece is None or piece.number == 0) for each in objective.counts(whole)])


def _eighth_of(whole: int, needed: int) -> int:
    return next((size for size in (whole * each // 8 for each in EIGHTHS) if size >= needed), whole)


def trimmed(part: Sequences, chunk: int) -> Sequences:
    """Drops padding that all the rows have, which changes no loss."""
    whole, needed = part.tokens.shape[1], max(int(part.labels.real.sum(1).max()), 2 * chunk)
    length = _eighth_of(whole, needed)
    return part.mapped(lambda each: each[:, : _rounded_up(length, part.piece, chunk)].contiguous())


def packed(part: Sequences, chunk: int, most: int | None = None) -> Sequences:
    """Padded rows as the documents of one row, if that has fewer tokens. It changes no loss either.

    For compiled blocks, its length is one of a few eighths of `most`.
    """
    real = part.labels.real
    places = torch.from_numpy(aligned_places(real.sum(1).numpy()[real.any(1).numpy()], chunk))
    length = max(int(places[-1]) + 1 if len(places) else 0, 2 * chunk)
    length = length if most is None else _eighth_of(most, length)
    if (length := _rounded_up(length, part.piece, chunk)) > PACKED_SHARE * real.numel():
        return part

    def row(values: Tensor, padding: int) -> Tensor:
        return values.new_full((1, length), padding).index_copy_(1, places, values[real][None])

    labels = Labels(row(part.labels.targets, IGNORE), row(real, False))
    return Sequences(row(part.tokens, 0), labels, labels.real, part.piece)


def batches_from(step: int, dataset: DataSet, recipe: TrainRecipe, ranks: Ranks) -> Generator[Batch, None, None]:
    """The batches of this step and all later ones."""
    size = recipe.train.batch_size
    while True:  # once more after each range of skipped batches
        with closing(dataset.batches(recipe.data_position(step), size, *ranks.data_share)) as batches:
            for batch in batches:
                yield batch
                step += 1
                if recipe.data_position(step) != recipe.data_position(step - 1) + size:
                    break


def accumulate_gradients(
    model: nn.Module,
    objective: Objective,
    batch: Split,
    ranks: Ranks,
    before_last: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor]:
    """Returns the global loss and its terms, still on the device."""
    totals = torch.zeros(1 + len(objective.names), device=ranks.device)
    for index, sequences in enumerate(batch.micro_batches, 1):
        if is_last := index == len(batch.micro_batches):
            before_last()
        with micro_batch(model, is_last):
            measured = objective(model, sequences.to(ranks.device), batch.counts)
            (measured.loss * ranks.world).backward()  # FSDP averages over the ranks, and the parts must add up
        totals += torch.cat([measured.loss.detach()[None], measured.terms])
    dist.all_reduce(totals)
    return totals[0], totals[1:]
