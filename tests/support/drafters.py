"""Small drafters for tests."""

from dataclasses import replace

import torch
from models import lively_model

from ncp.model.drafter.config import DraftConfig
from ncp.model.drafter.distillation import DraftTraining

SMALL_DRAFT = DraftConfig(layers=2, block=5, mixer_rank=3, mixer_group=4, candidates=3, selector_rank=6, anchors=7)


def lively_pair(dtype=torch.float64, draft=None, **changes):
    """A target, and the same in training beside a random drafter in which every part has an effect."""
    model = lively_model(dtype, **changes)
    config = replace(SMALL_DRAFT, **{"concept": model.config.has_concepts, **(draft or {})})
    training = DraftTraining(model.config, config).to(dtype)
    training.load_state_dict(model.state_dict(), strict=False)
    generator = torch.Generator().manual_seed(7)
    with torch.no_grad():
        for name, parameter in training.drafter.named_parameters():
            parameter.copy_(0.3 * torch.randn(parameter.shape, generator=generator))
            parameter += name.endswith(("norm.weight", ".own"))
    return model, training
