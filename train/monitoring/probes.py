"""Do the concepts carry anything? Measurements of a model on held-out windows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.codes import nearest_codes
from ...kernels.cross_entropy import IGNORE
from ...kernels.routes import Routing
from ...model.concepts import ConceptModel, Concepts, Signals
from ...model.losses import Labels
from ...model.network import LanguageModel
from ...model.routes import Router
from ...model.sequence import WholeRows
from ..objective import Sequences

Sums = dict[str, Any]


class Donors(NamedTuple):
    """For each row of a batch, the sequence whose concepts its decoder is given in place of its own."""

    tokens: Tensor
    #: [B]: False for the only window of a source, which has no donor.
    is_other: Tensor
    #: [B]: the source of the row and of its donor.
    sources: Tensor


def donor_places(sources: Sequence[int]) -> list[int]:
    """Each window's donor is half its source away. One from another source would measure the gap between the two."""
    members = defaultdict(list)
    for place, source in enumerate(sources):
        members[source].append(place)
    donors = {own: places[at - len(places) // 2] for places in members.values() for at, own in enumerate(places)}
    return [donors[place] for place in range(len(sources))]


@contextmanager
def _watching(hooks: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Hooks run inside the model's forward pass, where a sharded model's weights are whole."""
    with ExitStack() as stack:
        for module, hook in hooks.items():
            stack.callback(module.register_forward_hook(hook).remove)
        yield


def _add_concepts(
    sums: Sums, labels: Labels, rows: WholeRows, module: ConceptModel, _: object, concepts: Concepts
) -> None:
    whole, aimed = labels.real_concepts(module.config.chunk)
    whole, aimed = rows.own(whole), rows.own_pairs(aimed)
    pooled, codes, forecast = concepts.pooled.double(), concepts.codes, concepts.signals.forecast
    targets, target_codes = rows.later(pooled)[aimed], rows.later(codes)[aimed]
    forecast_codes = rows.earlier(nearest_codes(forecast, module.codebooks)[0])[aimed]
    sums["uses"] += F.one_hot(codes[whole], module.config.codes).sum(0)
    sums["forecasts"] += aimed.sum()
    sums["target"] += targets.sum(0)
    sums["target_square"] += targets.square().mean(1).sum()
    sums["forecast_error"] += (rows.earlier(forecast)[aimed] - targets).square().mean(1).sum()
    sums["copy_error"] += (rows.earlier(pooled)[aimed] - targets).square().mean(1).sum()
    sums["code_accuracy"] += (forecast_codes == target_codes).double().mean(1).sum()
    sums["copy_code_accuracy"] += (rows.earlier(codes)[aimed] == target_codes).double().mean(1).sum()


def _add_weights(
    sums: Sums, labels: Labels, rows: WholeRows, chunk: int, name: str, _: Router, __: object, routing: Routing
) -> None:
    real = rows.own(labels.real_concepts(chunk)[0] if name.startswith("concepts.") else labels.real)
    sums[f"routes/{name}"] += F.pad(routing.weights()[real].double(), (0, 1), value=1).sum(0)  # the count comes last


def _swapped_losses(
    model: LanguageModel, concepts: ConceptModel, batch: Sequences, rows: WholeRows, donor: Tensor
) -> Iterator[Tensor]:
    """Each row's loss with its donor's concepts, and then with none."""
    kept: list[Signals] = []
    with _watching({concepts: lambda _, __, output: kept.append(output.signals)}):
        model(donor, batch.labels, rows=rows)
    other = kept[0]
    none = Signals(torch.zeros_like(other.forecast), [torch.zeros_like(each) for each in other.raw], other.rate)
    for signals in other, none:
        with _watching({concepts: lambda _, __, output, signals=signals: output._replace(signals=signals)}):
            losses = model(batch.tokens, batch.labels, rows=rows).ntp
        yield losses.double().sum(1)


@torch.no_grad()
def probe(
    model: LanguageModel,
    batches: list[Sequences],
    donors: list[Donors],
    sources: Sequence[str] = ("",),
    total: Callable[[Tensor], Tensor] = lambda values: values,
) -> dict[str, float]:
    """With several `sources`, the losses are given for each too. `total` sums over ranks, if there are several."""
    sums: Sums = defaultdict(float)
    device, concepts = model.head.weight.device, model.concepts
    routers = {name: each for name, each in model.named_modules() if isinstance(each, Router)}
    if concepts is None and not routers:
        return {}
    for batch, donor in zip((each.to(device) for each in batches), donors, strict=True):
        labels, rows = batch.labels, batch.rows()
        weigh = partial(_add_weights, sums, labels, rows, model.config.chunk)
        hooks: dict[nn.Module, Any] = {router: partial(weigh, name) for name, router in routers.items()}
        if concepts is not None:
            hooks[concepts] = partial(_add_concepts, sums, labels, rows)
        with _watching(hooks):
            own = model(batch.tokens, labels, rows=rows).ntp.double().sum(1)
        if concepts is not None:
            other, none = _swapped_losses(model, concepts, batch, rows, donor.tokens.to(device))
            targets, is_other = (rows.own(labels.targets) != IGNORE).sum(1), donor.is_other.to(device)
            by_row = torch.stack([own, none, targets, (other - own) * is_other, targets * is_other], 1).cpu()
            sums["losses"] += by_row.new_zeros(len(sources), 5).index_add_(0, donor.sources, by_row)
    sums = {name: total(value.double().cpu()) for name, value in sums.items()}

    found = {}
    if concepts is not None:
        figures = _concept_figures(sums) | _losses(*sums["losses"].sum(0))
        for source, row in zip(sources, sums["losses"], strict=True) if len(sources) > 1 else ():
            figures |= {f"{name}/{source}": value for name, value in _losses(*row).items()}
        found = {f"probe/{name}": value for name, value in figures.items()}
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
    }


def _losses(own: Tensor, none: Tensor, targets: Tensor, rise: Tensor, swapped_targets: Tensor) -> dict[str, Tensor]:
    other = {"ntp_other_concepts": own / targets + rise / swapped_targets} if swapped_targets else {}
    return {"ntp": own / targets, **other, "ntp_no_concepts": none / targets}
