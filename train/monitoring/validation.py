"""The losses and probes of a model on a held-out set, shared out among the ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.dataset import HeldOutSet, share
from ..config import TrainConfig
from ..distributed.ranks import Ranks
from ..distributed.sharding import measuring
from ..micro_batches import micro_batch_rows, split
from ..objective import Objective
from .probes import Donors, donor_places, probe


class Validator:
    def __init__(
        self, held_out: HeldOutSet, objective: Objective, config: TrainConfig, ranks: Ranks, chunk: int
    ) -> None:
        self.objective, self.ranks, self.names = objective, ranks, held_out.held_out_names
        self.identity = held_out.held_out_identity()
        whole, batch = held_out.held_out(0, 1), held_out.held_out(*ranks.data_share)
        self.windows, (_, rows) = len(whole.tokens), micro_batch_rows(config, ranks.world)
        micro_batches = max(-(-self.windows // (ranks.data_share[1] * rows)), 1)
        own = split(batch, micro_batches, rows, objective, ranks.piece, chunk)
        self.batch = own.among(ranks.total(*own.counts))
        self.sources = torch.from_numpy(batch.sources)
        singles = (row for part in self.batch.micro_batches for row in part.split(1))
        self.row_counts = torch.tensor([objective.counts(row)[0] for row in singles], dtype=torch.float64)
        self.row_counts *= ranks.counts_rows

        self.can_probe = self.windows > 1 and not whole.is_padded  # a padded row has no concepts to lend
        mine = share(self.windows, *ranks.data_share)
        places = torch.tensor(donor_places(whole.sources.tolist()), dtype=torch.int64)[mine]
        lack = micro_batches * rows - len(places)
        longer = own.micro_batches[0].tokens.shape[1] - whole.tokens.shape[1]
        tokens = F.pad(torch.from_numpy(whole.tokens)[places], (0, longer, 0, lack))
        sources, is_other = (
            F.pad(each, (0, lack)) for each in (self.sources, places != torch.arange(self.windows)[mine])
        )
        self.donors = list(map(Donors, tokens.split(rows), is_other.split(rows), sources.split(rows)))

    def _by_source(self, values: Tensor) -> list[float]:
        sums = values.new_zeros(len(self.names)).index_add_(0, self.sources, values[: len(self.sources)])
        return self.ranks.total(*sums.tolist())

    def probes(self, model: nn.Module) -> dict[str, float]:
        def total(values: Tensor) -> Tensor:
            dist.all_reduce(values, group=self.ranks.hosts)
            return values

        with measuring(model):
            return probe(model, self.batch.micro_batches, self.donors, self.names, total)  # type: ignore[arg-type]

    def losses(self, model: nn.Module) -> dict[str, float]:
        """Each term's mean, and with several sources the first term's for each of them."""
        device, first = self.ranks.device, self.objective.names[0]
        with measuring(model):
            measured = [self.objective(model, each.to(device), self.batch.counts) for each in self.batch.micro_batches]
        terms = torch.stack([each.terms for each in measured]).cpu().double().sum(0)
        result = dict(zip(self.objective.names, self.ranks.total(*terms.tolist()), strict=True))
        if len(self.names) > 1:
            sums = self._by_source(torch.cat([each.rows for each in measured]).cpu().double())
            for name, total, count in zip(self.names, sums, self._by_source(self.row_counts), strict=True):
                if count:
                    result[f"{first}/{name}"] = total / count
        return result
