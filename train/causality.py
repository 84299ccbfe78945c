"""A part that lets a position see later tokens would train to a fine loss, and mean nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..model.config import ModelConfig
from ..model.losses import Labels
from ..settings import require
from .distributed.ranks import Ranks
from .distributed.sharding import local, measuring

CHUNKS = 4
#: Of the loss at a position. A part that routes its tokens may round differently when later ones change.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


@contextmanager
def _woken(model: nn.Module) -> Iterator[None]:
    """Gives values to the parameters that start at zero, behind which a part could look ahead later on."""
    generator = torch.Generator().manual_seed(0)
    zeros = [shard for shard in map(local, model.parameters()) if not shard.any()]
    for shard in zeros:
        shard.copy_(0.2 * torch.randn(shard.shape, generator=generator))
    yield
    for shard in zeros:
        shard.zero_()


def refuse_looking_ahead(model: nn.Module, config: ModelConfig, dtype: torch.dtype, ranks: Ranks) -> None:
    """Changes the tokens from each place in a chunk on. The losses before that place must stay as they are."""
    length, generator = CHUNKS * config.chunk + 2, torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab, (1, length), generator=generator).to(ranks.device)

    def losses(same: int) -> torch.Tensor:
        changed = torch.cat([tokens[:, :same], (tokens[:, same:] + 1) % config.vocab], 1)
        return model(changed, Labels.of(tokens)).ntp[0]

    with _woken(model), measuring(model), torch.compiler.set_stance("force_eager"):
        whole, places = losses(length), range(2 * config.chunk, 3 * config.chunk)
        moved = max((losses(same) - whole)[:same].abs().max().item() for same in places)
    names = ", ".join(part.class_name for name, part in config.parts.items() if name not in config.added_losses)
    with ranks.together():
        require(
            not moved > TOLERANCE[dtype],
            f"a position's prediction depends on later tokens (its loss moved by {moved:.2g}), so the model could "
            f"cheat. Look at {names}: each may read only its own position or chunk, and earlier ones",
        )
