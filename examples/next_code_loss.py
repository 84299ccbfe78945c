"""Trains the forecast to name the next concept's codes, where NCP only asks it to come close to that concept."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ncp.model.parts import Activations, AddedLoss


class NextCodeLoss(AddedLoss):
    per = "forecast"

    @dataclass
    class Options:
        label_smoothing: float = 0.0

    def forward(self, activations: Activations) -> Tensor:
        """The cross-entropy of each forecast, averaged over the segments: [B, M - 1]"""
        scores = activations.concepts.scores[:, :-1].float()  # [B, M - 1, segments, codes]
        next_codes = activations.concepts.codes[:, 1:]
        losses = F.cross_entropy(
            scores.flatten(0, 2), next_codes.flatten(), reduction="none", label_smoothing=self.options.label_smoothing
        )
        return losses.view(next_codes.shape).mean(-1)
