"""A part that lets a position see what it must not would train to a fine loss, and mean nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..model.config import ModelConfig
from ..model.losses import Labels
from ..settings import require
from .distributed.ranks import Ranks
from .distributed.sharding import local, measuring
from .objective import Sequences
from .recipe import TrainRecipe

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


def _names(config: ModelConfig) -> str:
    return ", ".join(part.class_name for part in config.without_added_losses().parts.values())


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
    with ranks.together():
        require(
            not moved > TOLERANCE[dtype],
            f"a position's prediction depends on later tokens (its loss moved by {moved:.2g}), so the model could "
            f"cheat. Look at {_names(config)}: each may read only its own position or chunk, and earlier ones",
        )


def refuse_mixing_positions(model: nn.Module, recipe: TrainRecipe, dtype: torch.dtype, ranks: Ranks) -> None:
    """A part that mixes positions by itself, as a convolution does, knows of neither documents nor other ranks."""
    config, degree = recipe.model, recipe.train.context_parallel
    length, generator = 2 * degree * config.chunk, torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab, (1, 2 * length), generator=generator)
    whole = Sequences(tokens, Labels.of(tokens))
    real = (torch.arange(2 * length) != length - 1)[None]

    def losses(batch: Sequences) -> torch.Tensor:
        rows = (batch := batch.to(ranks.device)).rows()
        return rows.whole(model(batch.tokens, batch.labels, rows=rows).ntp)[0]

    gaps = {}
    with _woken(model), measuring(model), torch.compiler.set_stance("force_eager"):
        if recipe.data.mask_documents:
            packed = losses(Sequences(tokens, Labels.of(tokens, real), real))[length:]
            gaps["data.mask_documents"] = packed - losses(whole.mapped(lambda each: each[:, length:]))
        if degree > 1:
            gaps["train.context_parallel"] = losses(whole._replace(piece=ranks.piece)) - losses(whole)
    with ranks.together():
        for key, gap in gaps.items():
            require(
                not gap.abs().mean() > TOLERANCE[dtype],
                f"{key} would change this model's results: {_names(config)} may mix positions only by `attend`",
            )
