from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import workers
from models import SMALL, lively_model, random_tokens, stack_the_routes
from runs import on_ranks

from ncp.model import Labels, new_model
from ncp.train.config import LossConfig, TrainConfig
from ncp.train.distributed.sharding import compile_and_recompute
from ncp.train.objective import Sequences

WEIGHTS = LossConfig(ncp=0.7, vq=1.3, z=0.01)
#: The last rows are too short for a concept target, and the very last is empty.
LENGTHS = [18, 13, 18, 9, 16, 11, 8, 17, 7, 5, 2, 0]


@pytest.mark.parametrize(("world", "shard_size"), [(1, None), (2, None), (3, None), (4, 2)])
def test_initial_weights_do_not_depend_on_the_ranks(world, shard_size):
    config = replace(SMALL, vocab_size=200)
    for weights in on_ranks(world, workers.initial_weights, config, shard_size):
        torch.testing.assert_close(weights, new_model(config, 7).state_dict(), atol=0, rtol=0)


def defined_gradients(model, tokens, monkeypatch):
    """The loss as the docs define it, one unpadded row at a time, with routes stacked the obvious way."""
    stack_the_routes(monkeypatch)
    ntp, z, ncp, vq = [], [], [], []
    for row, length in zip(tokens, LENGTHS[:-1], strict=False):
        output = model(row[None, :length])
        logits, pooled = output.logits[0, :-1], output.concepts.pooled[0].detach()
        ntp.append(F.cross_entropy(logits, row[1:length], reduction="none"))
        z.append(logits.logsumexp(-1) ** 2)
        ncp.append((output.concepts.signals.forecast[0, :-1] - pooled[1:]) ** 2)
        codes = model.concepts.codebooks[torch.arange(SMALL.segments), output.concepts.codes[0]]
        vq.append((codes.flatten(1) - pooled) ** 2)
    ntp, z, ncp, vq = (torch.cat(each).mean() for each in (ntp, z, ncp, vq))
    loss = ntp + WEIGHTS.z * z + WEIGHTS.ncp * ncp + WEIGHTS.vq * vq
    loss.backward()
    return loss.detach(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize(
    ("world", "rows", "settings", "frozen"),
    [
        (1, 12, {}, ()),
        (2, 2, {"recompute": "full"}, ()),
        (3, 4, {"recompute": "selective"}, ()),
        (2, 2, {"reshard": "token_blocks"}, ()),
        (4, 1, {"shard_size": 2, "reshard": False}, ()),
        (
            2,
            3,
            {"shard_size": 1},
            ("embed.", "encoder.blocks.0.", "encoder.routers.0.", "decoder.concept_reads."),
        ),
        (2, 3, {"recompute": "full"}, ("embed.", "encoder.", "decoder.", "head.", "concepts.stack.")),
        pytest.param(1, 6, {"compile": True, "recompute": "selective"}, (), marks=pytest.mark.slow),
    ],
)
def test_gradients_are_those_of_the_definition(world, rows, settings, frozen, monkeypatch):
    model, tokens = lively_model(), random_tokens(12, 18)
    batch = Sequences(tokens, Labels.of(tokens, torch.arange(18) < torch.tensor(LENGTHS)[:, None]))
    by_rank = [share.split(rows) for share in batch.split(12 // world)]
    arguments = SMALL, model.state_dict(), WEIGHTS, by_rank, TrainConfig(**settings), frozen
    found = on_ranks(world, workers.gradients, *arguments)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    expected = defined_gradients(model, tokens, monkeypatch)
    for each in found:
        torch.testing.assert_close(each, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_blocks_compile_once_and_without_breaks_at_full_depth(recompute):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    graphs = []
    deep = {"encoder_layers": 16, "concept_layers": 8, "decoder_layers": 16, "full_attention_every": 4}
    model, tokens = new_model(replace(SMALL, **deep)), random_tokens(1, 32)
    expected = model(tokens).logits
    compile_and_recompute(model, recompute, compiled=True, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(model(tokens).logits, expected)
    model(tokens, Labels.of(tokens)).head.backward()
    # Tokens or concepts, windowed or not.
    assert len(graphs) == 4
    assert not torch._dynamo.utils.counters["graph_break"]
