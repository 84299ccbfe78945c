"""Cuts a rank's share of a batch into micro-batches, and adds up their gradients."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.dataset import Batch, DataSet
from ..model.losses import Labels
from .config import TrainConfig, TrainRecipe
from .distributed.ranks import Ranks
from .distributed.sharding import micro_batch
from .objective import Objective, Sequences

#: A micro-batch of padded rows is cut to one of these eighths of its length: few, as each is compiled on its own.
EIGHTHS = (1, 2, 3, 4, 6, 8)


class Split(NamedTuple):
    """This rank's part of a global batch."""

    micro_batches: list[Sequences]
    #: The objective's counts: this rank's own, until `among` gives those of all.
    counts: list[float]

    def among(self, totals: list[float]) -> "Split":
        return Split(self.micro_batches, [max(total, 1) for total in totals])


def micro_batch_rows(config: TrainConfig, world: int) -> tuple[int, int]:
    """How many micro-batches make a step, and the rows of each. A size of `auto` must have been settled."""
    share = -(-config.batch_size // world)
    micro_batches = -(-share // int(config.micro_batch_size or share))
    return micro_batches, -(-share // micro_batches)


def split(batch: Batch, micro_batches: int, rows: int, objective: Objective) -> Split:
    """Every rank runs as many micro-batches, of the same size: FSDP needs the first, and compiled blocks the second.

    A rank with too few rows adds padding, which no loss counts.
    """
    lack = (0, 0, 0, micro_batches * rows - len(batch.tokens))
    tokens, real, counted = (F.pad(torch.from_numpy(each), lack) for each in (batch.tokens, *batch.masks()))
    whole = Sequences(tokens, Labels.of(tokens, real, counted))
    return Split(whole.split(rows), objective.counts(whole))


def trimmed(batch: Split, shortest: int) -> Split:
    """Drops padding that all the rows of a micro-batch have, which changes no loss."""

    def trim(part: Sequences) -> Sequences:
        whole, needed = part.tokens.shape[1], max(int(part.labels.real.sum(1).max()), shortest)
        length = next((size for size in (whole * each // 8 for each in EIGHTHS) if size >= needed), whole)
        tokens, *labels = (each[:, :length].contiguous() for each in (part.tokens, *part.labels))
        return Sequences(tokens, Labels(*labels))

    return Split([trim(part) for part in batch.micro_batches], batch.counts)


def batches_from(step: int, dataset: DataSet, recipe: TrainRecipe, ranks: Ranks) -> Generator[Batch, None, None]:
    """The batches of this step and all later ones."""
    size = recipe.train.batch_size
    while True:  # once more after each range of skipped batches
        with closing(dataset.batches(recipe.data_position(step), size, ranks.rank, ranks.world)) as batches:
            for batch in batches:
                yield batch
                step += 1
                if recipe.data_position(step) != recipe.data_position(step - 1) + size:
                    break


def accumulate_gradients(
    model: nn.Module,
    objective: Objective,
    batch: Split,
    config: TrainConfig,
    ranks: Ranks,
    before_last: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor]:
    """Returns the global loss and its terms, still on the device."""
    totals = torch.zeros(1 + len(objective.names), device=ranks.device)
    for index, sequences in enumerate(batch.micro_batches, 1):
        if is_last := index == len(batch.micro_batches):
            before_last()
        with micro_batch(model, config, is_last):
            measured = objective(model, sequences.to(ranks.device), batch.counts)
            (measured.loss * ranks.world).backward()  # FSDP averages over the ranks, and the parts must add up
        totals += torch.cat([measured.loss.detach()[None], measured.terms])
    dist.all_reduce(totals)
    return totals[0], totals[1:]
