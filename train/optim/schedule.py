"""The learning rate, as a function of the step."""

import math

from ...model.storage.manifest import Rewarm
from ..recipe import TrainRecipe


def lr_factor(recipe: TrainRecipe, step: int, rewarm: Rewarm | None = None) -> float:
    """The share of the peak learning rate at a step, counted from 1."""
    if rewarm is None:
        climb = recipe.optim.rewarm_steps
        return _scheduled(recipe, step) * (min((step - recipe.train.start_step) / climb, 1) if climb else 1)
    done = min((step - rewarm.step) / rewarm.steps, 1)
    return _scheduled(recipe, step) * (1 if done == 1 else rewarm.share + (1 - rewarm.share) * done)


def rewarm_after(step: int, before: TrainRecipe, under_way: Rewarm | None, now: TrainRecipe) -> Rewarm | None:
    """Where a new schedule lies above the old one, as when a run is extended, the learning rate climbs to it."""
    if lr_factor(now, step, under_way) == (old := lr_factor(before, step, under_way)):
        return under_way
    if (new := _scheduled(now, step)) <= old:  # it needs no climb, so none may be counted from the run's start
        return Rewarm(step, 1, 1.0) if now.optim.rewarm_steps else None
    left = now.train.steps - step
    return Rewarm(step, now.optim.rewarm_steps or max(now.optim.warmup_steps, left // 20, 1), old / new)


def _scheduled(recipe: TrainRecipe, step: int) -> float:
    optim = recipe.optim
    end = optim.schedule_steps or recipe.train.steps
    if step <= optim.warmup_steps:
        return step / optim.warmup_steps
    start = recipe.last_step_before_decay
    done = min(max(step - start, 0) / max(end - start, 1), 1)
    left = (1 + math.cos(math.pi * done)) / 2 if optim.schedule == "cosine" else 1 - done
    return optim.final_lr_fraction + (1 - optim.final_lr_fraction) * left
