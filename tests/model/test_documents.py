"""A document in a packed row against the same document alone."""

import numpy as np
import pytest
import torch
from documents import EOS, documents_of
from drafters import lively_pair
from models import VARIANTS, lively_model, random_tokens

from ncp.data.dataset import Batch
from ncp.data.packing import pack_windows
from ncp.errors import InputError
from ncp.kernels.cross_entropy import IGNORE
from ncp.model import Labels
from ncp.model.config import YarnConfig
from ncp.model.documents import PackedRows
from ncp.model.drafter.distillation import Blocks, choose_blocks
from ncp.train.distributed.sharding import compile_and_recompute

CASES = VARIANTS | {"yarn": {"yarn": YarnConfig(4.0, 8)}, "chunks_of_1": {"chunk": 1}}


def packed_rows(chunk, seed, length=46):
    windows = random_tokens(3, length, seed=seed).clamp(min=1).numpy()
    windows[np.random.default_rng(seed).random(windows.shape) < 0.12] = EOS
    windows[0, : 2 * chunk + 1] = [*[7] * (2 * chunk - 1), EOS, EOS]  # one that fills its chunks, and one of one token
    tokens, real = pack_windows(windows, EOS, chunk)
    masks = map(torch.from_numpy, Batch(tokens, np.zeros(3), real=real).masks())
    documents = [torch.tensor([each]) for window in windows for each in documents_of(window, chunk)]
    labels = Labels.of(tokens := torch.from_numpy(tokens), *masks)
    return tokens, labels, PackedRows(labels.real, tokens.device), documents


def terms_and_gradients(model, all_losses):
    terms = sum(torch.stack([each.head, each.ntp.sum(), *each.sums.values()]) for each in all_losses)
    return terms, torch.autograd.grad(terms.sum(), list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("name", CASES)
def test_a_document_has_the_logits_losses_and_gradients_that_it_has_alone(name):
    model = lively_model(torch.float64, **CASES[name])
    tokens, labels, rows, documents = packed_rows(model.config.chunk, list(CASES).index(name))
    alone = torch.cat([model(each).logits[0] for each in documents])
    torch.testing.assert_close(model(tokens, rows=rows).logits[labels.real], alone)
    torch.testing.assert_close(
        terms_and_gradients(model, [model(tokens, labels, 0.1, rows)]),
        terms_and_gradients(model, [model(each, Labels.of(each), 0.1) for each in documents]),
    )
    assert (labels.targets_after_next() != IGNORE).sum() == sum(max(each.numel() - 2, 0) for each in documents)


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_other_documents_compile_nothing_new(recompute):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    model, eager, graphs = lively_model(), lively_model(), []
    compile_and_recompute(model, recompute, compiled=True, backend=lambda graph, _: graphs.append(graph) or graph)
    batches = [packed_rows(4, seed)[:3] for seed in range(3)]
    for real in (
        torch.ones(3, 46, dtype=torch.bool),
        torch.arange(46).expand(3, -1) % 4 == 0,
    ):  # the longest and shortest
        batches.append((batches[0][0], Labels.of(batches[0][0], real), PackedRows(real, real.device)))
    for tokens, labels, rows in batches:
        torch.testing.assert_close(model(tokens, labels, rows=rows).ntp, eager(tokens, labels, rows=rows).ntp)
    assert len(graphs) == 4  # tokens or concepts, windowed or not
    assert not torch._dynamo.utils.counters["graph_break"]


def test_a_document_that_starts_within_a_chunk_is_refused():
    real = (torch.arange(16) != 5)[None]
    with pytest.raises(InputError, match="multiple of the chunk"):
        lively_model()(random_tokens(1, 16), rows=PackedRows(real, real.device))


def test_a_drafters_blocks_stay_within_their_documents():
    _, training = lively_pair()
    tokens, labels, rows, _ = packed_rows(4, 1)
    blocks = choose_blocks(tokens, labels, training.drafter.config, 0)
    expected = torch.zeros(3, 2, dtype=torch.float64)
    for row, place in (blocks.weights[..., 0] > 0).nonzero().tolist():
        anchor = int(blocks.anchors[row, place])
        start = anchor - int(rows.positions[row, anchor])
        end = anchor + int(labels.real[row, anchor:].cumprod(0).sum())
        document, places = tokens[row, None, start:end], anchor - start + torch.arange(5)
        weights = torch.exp(-torch.arange(5) / training.drafter.config.slot_decay) * (places < end - start - 1)
        alone = Blocks(places[None, :1], places.clamp(max=end - start - 1)[None, None], weights[None, None])
        assert anchor > start
        expected[row] += torch.cat(training(document, Labels.of(document), alone))
    assert expected.all()
    torch.testing.assert_close(torch.stack(training(tokens, labels, blocks, rows), 1), expected)
