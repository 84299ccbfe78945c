import pytest
import torch
import torch.nn.functional as F
from models import VARIANTS, lively_model, random_tokens
from scipy.stats import entropy

from ncp.model import Labels
from ncp.model.concepts import Signals
from ncp.model.sequence import WholeRows
from ncp.train.monitoring.probes import Donors, probe
from ncp.train.objective import Sequences


def probed(model, tokens, donors):
    return probe(
        model,
        Sequences(tokens, Labels.of(tokens)).split(2),
        [
            Donors(each, torch.ones(len(each), dtype=torch.bool), torch.zeros(len(each), dtype=torch.int64))
            for each in donors.split(2)
        ],
    )


@torch.no_grad()
def test_probes_are_their_definitions():
    model, tokens = lively_model(torch.float64), random_tokens(5, 22)
    donors, rows = tokens.roll(1, 0), WholeRows(22, tokens.device)
    concepts = model(tokens).concepts
    pooled, codes, forecast = concepts.pooled, concepts.codes, concepts.signals.forecast
    uses = [codes[..., segment].flatten().bincount(minlength=5) for segment in range(3)]
    forecast_codes = (forecast.view(5, 5, 3, 1, 8) - model.concepts.codebooks).norm(dim=-1).argmin(-1)

    def loss_with(signals):
        logits = model.head(model.decoder(model.encoder(model.embed(tokens), rows), signals, rows))
        return F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:])

    expected = {
        "codes_used": (torch.stack(uses) > 0).sum() / 15,
        "code_perplexity": sum(2 ** entropy(each, base=2) for each in uses) / 3,
        "forecast_error": F.mse_loss(forecast[:, :-1], pooled[:, 1:]),
        "copy_error": F.mse_loss(pooled[:, :-1], pooled[:, 1:]),
        "mean_error": pooled[:, 1:].flatten(0, 1).var(0, correction=0).mean(),
        "code_accuracy": (forecast_codes[:, :-1] == codes[:, 1:]).double().mean(),
        "copy_code_accuracy": (codes[:, :-1] == codes[:, 1:]).double().mean(),
        "ntp": loss_with(concepts.signals),
        "ntp_other_concepts": loss_with(model(donors).concepts.signals),
        "ntp_no_concepts": loss_with(Signals(0 * forecast, [0 * forecast] * 2, 4)),
    }
    found = probed(model, tokens, donors)
    assert {name: found[f"probe/{name}"] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}
    )
    assert len({found[f"probe/ntp{kind}"] for kind in ("", "_other_concepts", "_no_concepts")}) == 3

    first = model.encoder.routers[0](model.encoder(model.embed(tokens), rows).raw[0]).weights().mean((0, 1))
    assert [found[f"routes/encoder/0/{source}"] for source in (0, 1)] == pytest.approx(first.tolist())
    assert sum(found[f"routes/decoder.concept_reads/1/{source}"] for source in (0, 1)) == pytest.approx(1)


def test_a_plain_model_has_only_its_routes_to_show():
    tokens = random_tokens(2, 9)
    assert probed(lively_model(**VARIANTS["plain"]), tokens, tokens) == {}
    found = probed(lively_model(**VARIANTS["plain_with_routes"]), tokens, tokens)
    assert list(found) == [f"routes/decoder/{layer}/{source}" for layer in range(3) for source in range(layer + 2)]
