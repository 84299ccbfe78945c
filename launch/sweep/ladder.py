"""The ablation ladder: the overrides that turn one NCP recipe into each of its rungs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...analysis.experiments.sweep_index import RUNGS
from ...model.config import ModelConfig
from ...model.cost import flops_per_token, parameter_count
from ...model.user_code import class_of
from ...settings import one_of, require
from ..config import Recipe

#: A plain model counts as equal to the NCP model when its cost is within this share of it.
TOLERANCE = 0.01
FFN_MULTIPLE = 8
#: A rung derives these from the recipe's own. Whatever else it sets, it fixes.
SIZES = ("model.encoder_layers", "model.concept_layers", "model.decoder_layers", "model.ffn_width")
#: The results of `_equal_plain`, which builds many models, for the points of a grid that share an architecture.
_equal_sizes: dict[str, dict[str, Any]] = {}


def _concept_parts(model: ModelConfig) -> list[str]:
    """The user's parts that a plain model has no place for."""
    return [
        name for name, part in model.parts.items() if name != "block" and getattr(class_of(part), "per", "") != "token"
    ]


def _equal_plain(ncp: ModelConfig, cost: Callable[[ModelConfig], float]) -> dict[str, Any]:
    """The nearest depth. Where one layer is too coarse a step, the feed-forward width makes up the rest."""
    target = cost(replace(ncp, routes="all", mtp=False))
    parts = {name: part for name, part in ncp.parts.items() if name not in _concept_parts(ncp)}
    plain = replace(ncp, encoder_layers=0, concept_layers=0, routes="none", mtp=False, parts=parts)

    def cost_with(depth: int, ffn_width: int = ncp.ffn_width) -> float:
        return cost(replace(plain, decoder_layers=depth, ffn_width=ffn_width))

    depth = ncp.encoder_layers + ncp.decoder_layers
    while cost_with(depth) + cost_with(depth + 1) < 2 * target:
        depth += 1
    lack, ffn_width = target - cost_with(depth), ncp.ffn_width
    if abs(lack) > TOLERANCE * target:
        step = cost_with(depth, ffn_width + FFN_MULTIPLE) - cost_with(depth)
        ffn_width = max(ffn_width + FFN_MULTIPLE * round(lack / step), FFN_MULTIPLE)
    return {"model.decoder_layers": depth, "model.ffn_width": ffn_width}


def rung_settings(rung: str, recipe: Recipe) -> dict[str, Any]:
    """The recipe's vocabulary must be settled, since the output layer is part of the cost."""
    one_of("a rung", rung, *RUNGS)
    model = recipe.model
    require(model.has_concepts, "the ladder is derived from an NCP recipe, and this one has model.concept_layers=0")
    require(not recipe.train.init_from, "the ladder trains from scratch, so train.init_from must not be set")
    ncp = {"model.routes": "all", "model.mtp": False}
    plain = ncp | {
        "model.encoder_layers": 0,
        "model.concept_layers": 0,
        "model.decoder_layers": model.encoder_layers + model.decoder_layers,
        "model.routes": "none",
        **dict.fromkeys(f"model.parts.{name}" for name in _concept_parts(model)),
        **dict.fromkeys(f"loss.added.{name}" for name in _concept_parts(model) if name in recipe.loss.added),
    }
    costs: dict[str, Callable[[ModelConfig], float]] = {
        "plain-equal-compute": lambda each: flops_per_token(each, recipe.data.seq_len).total,
        "plain-equal-parameters": parameter_count,
    }
    if rung in costs:
        if (key := repr((rung, model, recipe.data.seq_len))) not in _equal_sizes:
            _equal_sizes[key] = _equal_plain(model, costs[rung])
        return plain | _equal_sizes[key]
    olmo = {"optim.name": "adamw", "model.init_std": 0.02, "model.qk_norm": "full"}
    if recipe.optim.muon_lr is not None:  # the learning rate of the matrices, which are most of the model
        olmo |= {"optim.lr": recipe.optim.muon_lr, "optim.muon_lr": None}
    return {
        "plain": plain,
        "plain-routes": plain | {"model.routes": "within"},
        "concepts": ncp | {"model.routes": "none", "loss.ncp": 0},
        "concepts-routes": ncp | {"loss.ncp": 0},
        "ncp": ncp,
        "conceptlm": ncp | {"model.routes": "none"},
        "plain-mtp": plain | {"model.mtp": True},
        "ncp-mtp": ncp | {"model.mtp": True},
        "olmo3-adamw": plain | olmo,
    }[rung]
