"""The output head's cross-entropy and z-loss, a slice of the positions at a time.

Gradients are taken in the forward pass, while each slice's logits are at hand, so that no logits
are saved or computed twice.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import operator, uses_triton, wide_dtype, widen

#: The target of a position that no loss counts.
IGNORE = -100
#: Logits in one slice. A GPU needs large matmuls to stay busy.
GPU_SLICE, CPU_SLICE = 2**28, 2**24
#: Tensor cores run at full speed only on sizes that are multiples of this.
VOCAB_MULTIPLE = 64


def head_loss_definition(
    hidden: Tensor, weight: Tensor, targets: Tensor, z_weight: float
) -> tuple[Tensor, Tensor, Tensor]:
    logits = widen(F.linear(hidden, weight))
    losses = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")
    z_losses = logits.logsumexp(-1).square() * (targets != IGNORE)
    return (losses + z_weight * z_losses).sum(), losses.detach(), z_losses.detach()


def head_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, z_weight: float, slice_rows: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of cross-entropy + z_weight * logsumexp^2, then both terms by position, without gradients.

    Hidden states are [N, D], the head's weight [V, D] and targets [N].
    """
    rows = slice_rows or rows_a_slice(len(weight), hidden.device.type)
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in (hidden, weight)]
    return _HeadLoss.apply(hidden, weight, targets, z_weight, rows, *wanted)


def rows_a_slice(vocab_size: int, device_type: str) -> int:
    rows = (CPU_SLICE if device_type == "cpu" else GPU_SLICE) // vocab_size
    return 1 << max(rows.bit_length() - 1, 7)


def _outputs(logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(len(logits), dtype=wide_dtype(logits))
    return losses, torch.empty_like(losses)


@operator(_outputs, mutates=("logits",))
def _logits_to_gradient(logits: Tensor, targets: Tensor, vocab_size: int, z_weight: float) -> tuple[Tensor, Tensor]:
    """Returns both losses by row, and overwrites the logits with their gradient; padding gets zeros."""
    if uses_triton(logits.device):
        from . import cross_entropy_triton

        losses, z_losses = _outputs(logits)
        cross_entropy_triton.launch(logits, targets.contiguous(), losses, z_losses, vocab_size, z_weight)
        return losses, z_losses
    values = widen(logits[:, :vocab_size])
    counted, index = (targets != IGNORE).unsqueeze(1), targets.clamp(min=0).unsqueeze(1)
    picked, peak = values.gather(1, index), values.amax(1, keepdim=True)
    total = values.sub_(peak).exp_().sum(1, keepdim=True)
    normaliser = peak + total.log()
    values.mul_(counted * (1 + 2 * z_weight * normaliser) / total)
    values.scatter_add_(1, index, -counted.to(values.dtype))
    logits[:, :vocab_size] = values
    return ((normaliser - picked) * counted).squeeze(1), (normaliser.square() * counted).squeeze(1)


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Add left @ right to `total`, which may be float32 where they are bf16. The first product overwrites it."""
    beta = 0 if is_first else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda and torch.cuda.get_device_capability(total.device)[0] >= 8:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    elif is_first:  # without a mixed-precision matmul, each product is rounded once and the sum is not
        total.copy_(left @ right)
    else:
        total.add_(left @ right)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        z_weight: float,
        rows: int,
        hidden_grad_wanted: bool,
        weight_grad_wanted: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        vocab_size = len(weight)
        if uses_triton(hidden.device) and vocab_size % VOCAB_MULTIPLE:
            weight = F.pad(weight, (0, 0, 0, -vocab_size % VOCAB_MULTIPLE))
        by_hidden = torch.empty_like(hidden) if hidden_grad_wanted else None
        # Summing many slices in bf16 would round the total at each of them.
        sum_dtype = wide_dtype(weight) if len(hidden) > rows else weight.dtype
        by_weight = torch.empty_like(weight, dtype=sum_dtype) if weight_grad_wanted else None
        parts = []
        for start in range(0, len(hidden), rows):
            span = slice(start, start + rows)
            logits = hidden[span] @ weight.T
            parts.append(_logits_to_gradient(logits, targets[span], vocab_size, z_weight))
            if by_hidden is not None:
                by_hidden[span].addmm_(logits, weight, beta=0)
            if by_weight is not None:
                _add_product(by_weight, logits.T, hidden[span], is_first=start == 0)
            del logits  # or two slices would be alive at once
        losses, z_losses = torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])
        del weight  # the padded copy makes room for the gradient's cast
        ctx.save_for_backward(by_hidden, None if by_weight is None else by_weight[:vocab_size].to(hidden.dtype))
        ctx.mark_non_differentiable(losses, z_losses)
        return losses.sum() + z_weight * z_losses.sum(), losses, z_losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        by_hidden, by_weight = (None if each is None else each * grad for each in ctx.saved_tensors)
        return by_hidden, by_weight, None, None, None, None, None
