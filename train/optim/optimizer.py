"""Muon and AdamW on shards, with clipping. A bad step is masked on the device, without a host sync."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from ...model.parameters import declarations
from ..config import OptimConfig
from ..distributed.hardware import cpu_has_bf16
from ..distributed.ranks import Ranks
from ..distributed.sharding import local
from . import muon
from .guard import StepGuard

#: The parameters that are updated alike: by whether Muon trains them, whether they decay, and their learning rate.
Groups = dict[tuple[bool, bool, float], list[str]]


def muon_names(model: nn.Module, config: OptimConfig) -> list[str]:
    return [name for name, declared in declarations(model).items() if declared.muon and config.name == "muon"]


def _descend(tensors: list[Tensor], steps: list[Tensor], lr: float, decay: float, rejected: Tensor) -> None:
    """tensor -= lr * (step + decay * tensor). A rejected step changes nothing, even if it is not finite."""
    options: dict[str, Any] = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False}
    sgd(tensors, steps, [None] * len(tensors), fused=True, found_inf=rejected, lr=lr, weight_decay=decay, **options)


class Optimizer:
    """Frozen parameters get no state."""

    def __init__(self, model: nn.Module, config: OptimConfig, ranks: Ranks, dtype: torch.dtype) -> None:
        self.config, self.ranks = config, ranks
        self.muon_dtype = torch.float32 if ranks.device.type == "cpu" and not cpu_has_bf16() else dtype
        self.parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.matrices = [name for name in muon_names(model, config) if name in self.parameters]
        self.decays = {name: declared.decay for name, declared in declarations(model).items()}
        self.momenta = {name: torch.zeros_like(self.parameters[name]) for name in self.matrices}
        others = {name: each for name, each in self.parameters.items() if name not in self.momenta}
        self.means = {name: torch.zeros_like(each) for name, each in others.items()}
        self.variances = {name: torch.zeros_like(each) for name, each in others.items()}
        self.shapes: list[Any] = [tuple(self.parameters[name].shape) for name in self.matrices]
        self.rounds = list(muon.deal(self.shapes, ranks.shards))
        self.updates = torch.zeros((), device=ranks.device)
        self.guard = StepGuard(config, ranks.device)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for kind, tensors in ("momentum", self.momenta), ("mean", self.means), ("variance", self.variances):
            yield from ((f"{name}/{kind}", tensor) for name, tensor in tensors.items())

    def scalars(self) -> dict[str, Any]:
        return {"updates": self.updates.item(), "guard": self.guard.state()}

    def restore_scalars(self, scalars: dict[str, Any]) -> None:
        self.updates.fill_(scalars["updates"])
        self.guard.restore(scalars["guard"])

    @torch.no_grad()
    def step(self, lr_factor: float, loss: Tensor, multipliers: Mapping[str, float] | None = None) -> Tensor:
        """Applies and clears the gradients, and returns their norm before clipping.

        `multipliers` scale the learning rates of the parameters that they name.
        """
        grads = {name: local(torch.zeros_like(p) if p.grad is None else p.grad) for name, p in self.parameters.items()}
        held = [grad for grad in grads.values() if grad.numel()] or [self.updates.new_zeros(1)]
        squares = torch.stack(torch._foreach_norm(held)).square().sum()
        dist.all_reduce(squares, group=self.ranks.shard_group)
        norm = squares.sqrt()
        accepted = self.guard.accepts(loss, norm)
        if self.config.clip is not None:
            torch._foreach_mul_(held, (self.config.clip / (norm + 1e-6)).clamp(max=1))
        rejected = (~accepted).float()
        groups: Groups = defaultdict(list)
        for name in (name for name in grads if grads[name].numel()):
            groups[name in self.momenta, self.decays[name], lr_factor * (multipliers or {}).get(name, 1)].append(name)
        self._muon(grads, {group: names for group, names in groups.items() if group[0]}, rejected)
        self._adamw(grads, {group: names for group, names in groups.items() if not group[0]}, rejected)
        self.updates += accepted
        for parameter in self.parameters.values():
            parameter.grad = None
        return norm

    def _muon(self, grads: dict[str, Tensor], groups: Groups, rejected: Tensor) -> None:
        """Each stage is one operation on all the matrices. The gradients' memory holds what passes between them."""
        config = self.config
        held = [name for name in self.matrices if grads[name].numel()]
        values, momenta = [grads[name] for name in held], [local(self.momenta[name]) for name in held]
        _descend(momenta, values, config.muon_momentum - 1, -1.0, rejected)  # momentum += (1 - beta) (grad - momentum)
        if held:
            torch._foreach_lerp_(values, momenta, config.muon_momentum if config.muon_nesterov else 1.0)
        shards = [grads[name] for name in self.matrices]
        for hands in self.rounds:
            muon.orthogonalise_shards(hands, shards, self.shapes, self.ranks.shard_group, self.muon_dtype)
        lr = config.lr if config.muon_lr is None else config.muon_lr
        decay = config.weight_decay if config.muon_weight_decay is None else config.muon_weight_decay
        for (_, decays, lr_factor), names in groups.items():
            weights = [local(self.parameters[name]) for name in names]
            _descend(weights, [grads[name] for name in names], lr_factor * lr, decay * decays, rejected)

    def _adamw(self, grads: dict[str, Tensor], groups: Groups, rejected: Tensor) -> None:
        config = self.config
        for (_, decays, lr_factor), names in groups.items():
            adamw(
                [local(self.parameters[name]) for name in names],
                [grads[name] for name in names],
                [local(self.means[name]) for name in names],
                [local(self.variances[name]) for name in names],
                [],
                list(self.updates.repeat(len(names)).unbind()),
                fused=True,
                found_inf=rejected,
                amsgrad=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=lr_factor * config.lr,
                weight_decay=config.weight_decay * decays,
                eps=config.eps,
                maximize=False,
            )
