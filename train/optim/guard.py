"""Decides on the device whether a step may change the weights."""

from typing import Any

import torch
from torch import Tensor

from ..config import OptimConfig


class StepGuard:
    """Rejects non-finite steps always, and spikes if the recipe asks for it."""

    def __init__(self, config: OptimConfig, device: torch.device) -> None:
        self.sigmas = config.spike_sigmas
        #: Loss and gradient norm of the recent finite steps, oldest first; NaN where there is none yet.
        self.recent = torch.full((config.spike_window, 2), torch.nan, device=device)
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.non_finite_streak = torch.zeros_like(self.skipped)

    def accepts(self, loss: Tensor, norm: Tensor) -> Tensor:
        now = torch.stack([loss, norm]).float()
        accepted = finite = now.isfinite().all()
        if self.sigmas is not None:
            mean = self.recent.nanmean(0)
            limit = mean + self.sigmas * (self.recent - mean).square().nanmean(0).sqrt()
            enough_seen = self.recent[len(self.recent) // 2, 0].isfinite()
            accepted = finite & ~(enough_seen & (now > limit).any())
        # Spikes are remembered too, or a lasting shift in the loss would be skipped for ever.
        self.recent = torch.where(finite, torch.cat([self.recent[1:], now[None]]), self.recent)
        self.skipped += ~accepted
        self.non_finite_streak = (self.non_finite_streak + 1) * ~finite
        return accepted

    def state(self) -> dict[str, Any]:
        recent = self.recent[self.recent[:, 0].isfinite()].tolist()
        return {
            "recent": recent,
            "skipped": int(self.skipped),
            "non_finite_streak": int(self.non_finite_streak),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if recent := state["recent"][-len(self.recent) :]:
            self.recent[-len(recent) :] = torch.tensor(recent)
        self.skipped.fill_(state["skipped"])
        self.non_finite_streak.fill_(state["non_finite_streak"])
