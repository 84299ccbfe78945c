"""Do the concepts carry anything? Measurements of a model on held-out windows."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.codes import nearest_codes
from ..kernels.cross_entropy import IGNORE
from ..kernels.routes import Routing
from ..model.concepts import ConceptModel, Concepts, Signals
from ..model.network import LanguageModel
from ..model.routes import Router
from .objective import Sequences

Sums = dict[str, Any]


@contextmanager
def _watching(hooks: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Hooks run inside the model's forward pass, where a sharded model's weights are whole."""
    with ExitStack() as stack:
        for module, hook in hooks.items():
            stack.callback(module.register_forward_hook(hook).remove)
        yield


def _add_concepts(sums: Sums, batch: Sequences, module: ConceptModel, _: object, concepts: Concepts) -> None:
    whole, aimed = batch.labels.real_concepts(module.config.chunk)
    pooled, codes, forecast = concepts.pooled.double(), concepts.codes, concepts.signals.forecast
    targets, target_codes = pooled[:, 1:][aimed], codes[:, 1:][aimed]
    forecast_codes = nearest_codes(forecast, module.codebooks)[0][:, :-1][aimed]
    sums["uses"] += F.one_hot(codes[whole], module.config.codes).sum(0)
    sums["forecasts"] += aimed.sum()
    sums["target"] += targets.sum(0)
    sums["target_square"] += targets.square().mean(1).sum()
    sums["forecast_error"] += (forecast[:, :-1][aimed] - targets).square().mean(1).sum()
    sums["copy_error"] += (pooled[:, :-1][aimed] - targets).square().mean(1).sum()
    sums["code_accuracy"] += (forecast_codes == target_codes).double().mean(1).sum()
    sums["copy_code_accuracy"] += (codes[:, :-1][aimed] == target_codes).double().mean(1).sum()


def _add_weights(sums: Sums, batch: Sequences, chunk: int, name: str, _: Router, __: object, routing: Routing) -> None:
    real = batch.labels.real_concepts(chunk)[0] if name.startswith("concepts.") else batch.labels.real
    sums[f"routes/{name}"] += F.pad(routing.weights()[real].double(), (0, 1), value=1).sum(0)  # the count comes last


def _add_swaps(sums: Sums, model: LanguageModel, concepts: ConceptModel, batch: Sequences, donor: Tensor) -> None:
    kept: list[Signals] = []
    with _watching({concepts: lambda _, __, output: kept.append(output.signals)}):
        model(donor, batch.labels)
    other = kept[0]
    none = Signals(torch.zeros_like(other.forecast), [torch.zeros_like(each) for each in other.raw], other.rate)
    for name, signals in ("ntp_other_concepts", other), ("ntp_no_concepts", none):
        with _watching({concepts: lambda _, __, output, signals=signals: output._replace(signals=signals)}):
            sums[name] += model(*batch).losses.ntp.double().sum()


@torch.no_grad()
def probe(
    model: LanguageModel,
    batches: list[Sequences],
    donors: list[Tensor],
    total: Callable[[Tensor], Tensor] = lambda values: values,
) -> dict[str, float]:
    """`donors` are other sequences' tokens, shaped like the batches. `total` sums over ranks, if there are several."""
    sums: Sums = defaultdict(float)
    device, concepts = model.head.weight.device, model.concepts
    routers = {name: each for name, each in model.named_modules() if isinstance(each, Router)}
    if concepts is None and not routers:
        return {}
    for batch, donor in zip((each.to(device) for each in batches), donors, strict=True):
        weigh = partial(_add_weights, sums, batch, model.config.chunk)
        hooks: dict[nn.Module, Any] = {router: partial(weigh, name) for name, router in routers.items()}
        if concepts is not None:
            hooks[concepts] = partial(_add_concepts, sums, batch)
        with _watching(hooks):
            sums["ntp"] += model(*batch).losses.ntp.double().sum()
        sums["targets"] += (batch.labels.targets != IGNORE).sum()
        if concepts is not None:
            _add_swaps(sums, model, concepts, batch, donor.to(device))
    sums = {name: total(value.double().cpu()) for name, value in sums.items()}

    found = {} if concepts is None else {f"probe/{name}": value for name, value in _concept_figures(sums).items()}
    for name in routers:
        *weights, count = sums[f"routes/{name}"]
        label = name.replace(".stack.", ".").replace(".routers.", "/")
        found |= {f"routes/{label}/{source}": weight / count for source, weight in enumerate(weights)}
    return {name: float(value) for name, value in found.items()}


def _concept_figures(sums: Sums) -> dict[str, Tensor]:
    shares, forecasts = F.normalize(sums["uses"], p=1, dim=1), sums["forecasts"]
    means = ("forecast_error", "copy_error", "code_accuracy", "copy_code_accuracy")
    return {
        "codes_used": (shares > 0).double().mean(),
        "code_perplexity": torch.special.entr(shares).sum(1).exp().mean(),
        **{name: sums[name] / forecasts for name in means},
        "mean_error": sums["target_square"] / forecasts - (sums["target"] / forecasts).square().mean(),
        **{name: sums[name] / sums["targets"] for name in ("ntp", "ntp_other_concepts", "ntp_no_concepts")},
    }
