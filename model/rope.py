"""Rotary positions, with YaRN's scaling or Llama 3's."""

import math

import torch
from torch import Tensor

from .config import ModelConfig

#: Cosines and signed sines, each [B or 1, T, 1, head size].
Rope = tuple[Tensor, Tensor]


def rope_tables(
    config: ModelConfig, positions: Tensor, full_attention: bool, dtype: torch.dtype, of_concepts: bool = False
) -> Rope:
    half = config.head_size // 2
    pairs = torch.arange(half, device=positions.device, dtype=dtype)
    frequencies, gain = 1.0 / config.rope_base ** (pairs / half), 1.0
    if (scaling := config.llama3_rope) is not None:
        turns = frequencies * (scaling.original_length / (2 * math.pi))
        kept = ((turns - scaling.slow_turns) / (scaling.fast_turns - scaling.slow_turns)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    if full_attention and (yarn := config.yarn) is not None:
        length = (yarn.concept_length or yarn.original_length / config.chunk) if of_concepts else yarn.original_length

        def pair_that_turns(times: float) -> float:
            return half * math.log(length / (times * 2 * math.pi)) / math.log(config.rope_base)

        low = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
        high = min(math.ceil(pair_that_turns(yarn.beta_slow)), config.head_size - 1)
        slowed = ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)
        frequencies = torch.lerp(frequencies, frequencies / yarn.factor, slowed)
        gain = yarn.attention_factor or 0.1 * math.log(yarn.factor) + 1
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos() * gain, angles.sin() * gain
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, rope: Rope) -> Tensor:
    """Turns each pair (i, i + head size / 2) of [B, T, heads, head size]."""
    cos, sin = rope
    swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * cos, swapped, sin).to(x.dtype)
