"""What a run minimises: named terms, each a mean over the whole global batch."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..kernels.cross_entropy import IGNORE
from ..model.config import ModelConfig
from ..model.losses import Labels
from ..model.user_code import class_of
from .config import LossConfig


class Sequences(NamedTuple):
    tokens: Tensor
    labels: Labels

    def split(self, rows: int) -> list["Sequences"]:
        parts = zip(*(each.split(rows) for each in (self.tokens, *self.labels)), strict=True)
        return [Sequences(tokens, Labels(*labels)) for tokens, *labels in parts]

    def to(self, device: torch.device) -> "Sequences":
        if device.type == "cpu":
            return self
        tokens, *labels = (each.pin_memory().to(device, non_blocking=True) for each in (self.tokens, *self.labels))
        return Sequences(tokens, Labels(*labels))


class Measured(NamedTuple):
    #: This micro-batch's part of the global loss.
    loss: Tensor
    #: Its part of each term's global mean, without gradients.
    terms: Tensor
    #: Each row's sum of the first term, without gradients.
    rows: Tensor


class Objective(Protocol):
    #: The first term is the one that runs are judged by.
    names: list[str]

    def counts(self, batch: Sequences) -> list[float]:
        """How many items each term sums over. The batch is on the host."""

    def __call__(self, model: nn.Module, batch: Sequences, counts: list[float]) -> Measured:
        """`counts` are those of the global batch, and at least 1."""


class LanguageModelling:
    """NTP + z * z-loss + alpha * NCP + beta * VQ, and the model's multi-token prediction and added losses."""

    def __init__(self, model: ModelConfig, weights: LossConfig) -> None:
        self.chunk, self.z_weight = model.chunk, weights.z
        #: Each term beyond the next token's, with its weight and what it is a mean over.
        self.terms = {"ncp": (weights.ncp, "forecast"), "vq": (weights.vq, "concept")} if model.has_concepts else {}
        self.terms |= {"mtp": (weights.mtp, "")} if model.mtp else {}
        for name in model.added_losses:
            self.terms[name] = weights.added.get(name, 1.0), class_of(model.parts[name]).per
        self.names = ["ntp", "z", *self.terms]

    def counts(self, batch: Sequences) -> list[float]:
        labels, kinds = batch.labels, ["token", "token", *(per for _, per in self.terms.values())]
        masks = {
            per: labels.counted(per, self.chunk) if per else labels.targets_after_next() != IGNORE for per in {*kinds}
        }
        return torch.stack([masks[per].sum() for per in kinds]).double().tolist()

    def __call__(self, model: nn.Module, batch: Sequences, counts: list[float]) -> Measured:
        losses = model(batch.tokens, batch.labels, self.z_weight)
        loss = losses.head / counts[0]
        terms = [losses.ntp.sum() / counts[0], losses.z.sum() / counts[0]]
        for (name, (weight, _)), count in zip(self.terms.items(), counts[2:], strict=True):
            terms.append(losses.sums[name] / count)
            loss = loss + weight * terms[-1]
        return Measured(loss, torch.stack(terms).detach(), losses.ntp.sum(1))
