"""Early signs of attention blowing up: each layer's largest logit and its largest query and key heads."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...kernels.attention import for_each_head, visible
from ...model.block import Attention
from ...model.sequence import WholeRows
from ..distributed.sharding import measuring
from ..objective import Objective, Sequences

#: Queries scored at once, which bounds the memory.
QUERIES = 256
KINDS = ("max_logit", "query_norm", "key_norm")


def _measure(found: dict[str, Tensor], name: str, rows: WholeRows, real: Tensor, layer: Attention, args: Any) -> None:
    """Over the `real` positions [T] of one row."""
    query, key = rows.own_heads(*layer.project(*args[:2])[:2])
    query, key = (for_each_head(each, query).float().transpose(1, 2) for each in (query, key))
    positions = torch.arange(query.shape[2], device=query.device)
    peaks = []
    for start in range(0, len(positions), QUERIES):
        stop = start + QUERIES
        logits = query[:, :, start:stop] @ key[:, :, :stop].mT * query.shape[-1] ** -0.5
        seen = visible(positions[start:stop], positions[:stop], layer.window)
        seen &= positions[:stop] >= (positions - rows.whole_positions[0])[start:stop, None]  # in its own document
        seen &= real[start:stop, None]
        peaks.append(logits.masked_fill_(~seen, -torch.inf).max())
    # The mean length of each head's vectors; the largest head is the one that runs away.
    norms = (((each[0].norm(dim=-1) * real).sum(1) / real.sum().clamp(min=1)).max() for each in (query, key))
    found[name] = torch.stack([torch.stack(peaks).max(), *norms])


def layer_name(path: str) -> str:
    """`decoder.stack.blocks.3.attention` becomes `decoder.3`."""
    return f"{path.split('.')[0]}.{next(part for part in path.split('.') if part.isdigit())}"


def attention_stats(
    model: nn.Module, objective: Objective, sample: Sequences, device: torch.device
) -> dict[str, float]:
    """The largest values that any rank sees on its sample of the batch."""
    found: dict[str, Tensor] = {}
    layers: list[tuple[str, nn.Module]] = [
        (name, each) for name, each in model.named_modules() if isinstance(each, Attention) and ".blocks." in name
    ]
    sample, hooks = sample.to(device), []
    chunk: int = model.config.chunk  # type: ignore[assignment]
    rows, real = sample.rows(), sample.labels.real[0]
    for name, layer in layers:
        seen = rows, real
        if name.startswith("concepts."):
            seen = rows.of_concepts(chunk), sample.labels.real_concepts(chunk)[0][0]
        hooks.append(layer.register_forward_pre_hook(partial(_measure, found, layer_name(name), *seen)))
    with measuring(model), torch.compiler.set_stance("force_eager"):
        objective(model, sample, [1.0] * len(objective.names))
    for hook in hooks:
        hook.remove()
    if not found:  # blocks of the user's need not use our attention
        return {}
    values = torch.stack(list(found.values()))
    if not sample.labels.real.any():
        values.fill_(-torch.inf)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return {
        f"attention/{kind}/{name}": value
        for name, row in zip(found, values.tolist(), strict=True)
        for kind, value in zip(KINDS, row, strict=True)
    }
