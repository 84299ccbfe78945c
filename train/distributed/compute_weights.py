"""Mixed precision for a model that one rank holds whole, at a small part of FSDP's cost to the host."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

#: Gradients are joined into one tensor of at most this many values to be added up, or one alone if it is larger.
BUCKET_VALUES = 2**26


def buckets(sizes: Sequence[int]) -> Iterator[slice]:
    start, held = 0, 0
    for index, size in enumerate(sizes):
        if held and held + size > BUCKET_VALUES:
            yield slice(start, index)
            start, held = index, 0
        held += size
    yield slice(start, len(sizes))


class ComputeWeights:
    """Narrow copies stand in for the trained float32 weights, from a forward pass until `put_back`."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        places = [
            (module, name, weight)
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight.requires_grad
        ]
        places.sort(key=lambda place: -place[2].numel())  # small odd sizes would misalign all that follows them
        self.places = [place[:2] for place in places]
        self.weights: list[Tensor] = [place[2] for place in places]
        self.copies: list[Tensor] = [nn.Parameter(torch.empty_like(each, dtype=dtype)) for each in self.weights]
        self.buckets = list(buckets([each.numel() for each in self.weights]))
        self.totals: list[Tensor] = []
        self.standing_in = False
        model.register_forward_pre_hook(self._stand_in)

    def _install(self, parameters: list[Tensor]) -> None:
        for (module, name), parameter in zip(self.places, parameters, strict=True):
            module._parameters[name] = parameter  # type: ignore[assignment]

    @torch.no_grad()
    def _stand_in(self, *_: object) -> None:
        if not self.standing_in:
            torch._foreach_copy_(self.copies, self.weights)
            self._install(self.copies)
            self.standing_in = True

    def add_gradients(self) -> None:
        """Moves the copies' gradients into float32 sums."""
        for index, bucket in enumerate(self.buckets):
            grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in self.copies[bucket]]
            for each in self.copies[bucket]:
                each.grad = None
            joined = torch._utils._flatten_dense_tensors(grads)
            del grads
            if index < len(self.totals):
                self.totals[index] += joined
            else:
                self.totals.append(joined.float())

    def put_back(self) -> None:
        """The model has its own weights again, with the sums as their gradients."""
        self._install(self.weights)
        self.standing_in = False
        for bucket, total in zip(self.buckets, self.totals, strict=False):
            weights = self.weights[bucket]
            for weight, grad in zip(weights, torch._utils._unflatten_dense_tensors(total, weights), strict=True):
                weight.grad = grad
        self.totals = []
