"""Muon's orthogonalisation, for matrices whose rows are spread over a group of ranks.

Each matrix is sent whole to one rank of the group, orthogonalised there, and its rows sent back.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

NEWTON_SCHULZ_STEPS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
#: A rank works on about this many values at once, or on one matrix if that is larger.
SCRATCH_VALUES = 2**26

Shape = tuple[int, int]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Moves the singular values of each of [count, rows, columns] close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def orthogonalise_flops(shape: Shape) -> int:
    short, long = sorted(shape)
    return NEWTON_SCHULZ_STEPS * (4 * short * short * long + 2 * short**3)


def deal(shapes: Sequence[Shape], ranks: int, scratch: int = SCRATCH_VALUES) -> Iterator[list[list[int]]]:
    """Rounds of work, each with a list of matrices for every rank.

    The dearest go first and all shapes are dealt together, so that a wide group leaves no rank two
    matrices while another has none.
    """
    order = sorted(range(len(shapes)), key=lambda i: (-orthogonalise_flops(shapes[i]), shapes[i]))
    while order:
        each = max(scratch // max(shapes[i][0] * shapes[i][1] for i in order), 1)
        taken, order = order[: each * ranks], order[each * ranks :]
        yield [taken[rank::ranks] for rank in range(ranks)]


def _exchange(values: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    if len(sent) == 1:
        return values
    result = values.new_empty(sum(received))
    dist.all_to_all_single(result, values, received, sent, group)
    return result


def orthogonalise_shards(
    hands: list[list[int]], shards: Sequence[Tensor], shapes: Sequence[Shape], group: Any, dtype: torch.dtype
) -> None:
    """One round of `deal`: overwrites this rank's rows of each matrix with its rows of the update.

    The update has the size of AdamW's, so that the two can share a learning rate.
    """
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    order = [i for hand in hands for i in hand]
    # Short shards are padded, so that every rank sends the same amount of a matrix.
    size = {i: -(-shapes[i][0] // ranks) * shapes[i][1] for i in order}
    to_each = [sum(size[i] for i in hand) for hand in hands]
    from_each = [to_each[rank]] * ranks
    starts = zip(order, accumulate((size[i] for i in order), initial=0), strict=False)
    held = [(shards[i], start) for i, start in starts if shards[i].numel()]

    def places(packed: Tensor) -> list[Tensor]:
        return [packed.as_strided(shard.shape, (shard.shape[1], 1), start) for shard, start in held]

    packed = shards[0].new_empty(sum(to_each), dtype=dtype)
    if held:
        torch._foreach_copy_(places(packed), [shard for shard, _ in held])
    dealt, start = _exchange(packed, to_each, from_each, group).view(ranks, -1), 0
    del packed
    for (height, width), same in groupby(hands[rank], key=lambda i: shapes[i]):
        batch = list(same)
        stop = start + len(batch) * size[batch[0]]
        pieces = dealt[:, start:stop].unflatten(1, (len(batch), -1, width)).transpose(0, 1)
        whole = pieces.flatten(1, 2)  # [count, padded rows, columns]
        result = orthogonalise(whole[:, :height])
        if padding := whole.shape[1] - height:
            result = F.pad(result, (0, 0, 0, padding))
        torch.mul(result.unflatten(1, (ranks, -1)), 0.2 * max(height, width) ** 0.5, out=pieces)
        start = stop
    packed = _exchange(dealt.view(-1), from_each, to_each, group)
    if held:
        torch._foreach_copy_([shard for shard, _ in held], places(packed))
