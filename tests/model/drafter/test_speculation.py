"""Speculative decoding gives what the target gives, whatever the drafter proposes."""

import random
from itertools import product

import pytest
import torch
from drafters import lively_pair
from models import VARIANTS, lively_model, random_tokens
from scipy.stats import chisquare

from ncp.errors import InputError
from ncp.model import Sampling, Tally, generate, speculate
from ncp.model.config import YarnConfig
from ncp.model.drafter import speculation
from ncp.model.drafter.speculation import Proposal, Speculation, select_path
from ncp.model.inference.generation import GREEDY


def prompts_of(lengths, vocab_size=53):
    return [random_tokens(1, length, vocab_size, seed=length)[0].tolist() for length in lengths]


TARGETS = {name: VARIANTS[name] for name in ("default", "released", "no_routes", "chunks_of_3", "plain")}
TARGETS["yarn"] = {"yarn": YarnConfig(4, 8)}


@pytest.mark.parametrize("target", TARGETS)
def test_greedy_output_is_the_targets_with_a_random_drafter(target):
    model, training = lively_pair(torch.float32, vocab_size=5, **TARGETS[target])
    prompts = prompts_of(range(1, 11), 5)
    wanted = generate(model, prompts, 25)
    assert speculate(model, training.drafter, prompts, 25) == wanted
    assert speculate(model, training.drafter, prompts[:1], 25) == wanted[:1]


def propose_the_truth(monkeypatch, prompts, truth, right):
    """Replaces the proposals by the target's own tokens, of which only the first `right()` are left right."""
    slots, state = Speculation.slots, {}

    def noting(self, embedded):
        state["batch"] = self
        return slots(self, embedded)

    def selecting(self, rows):
        state["rows"] = [state["rows"][row] for row in rows]
        select(self, rows)

    def proposing(model, drafter, *_):
        rows = []
        for row, length in zip(state["rows"], state["batch"].cache.lengths, strict=True):
            tokens = truth[row][length + 1 - len(prompts[row]) :][: drafter.config.block]
            if (fault := right()) < len(tokens):
                tokens[fault] = (tokens[fault] + 1) % model.config.vocab
            rows.append(tokens)
        return Proposal(torch.tensor(rows), None, None)

    select, state["rows"] = Speculation.select, list(range(len(prompts)))
    monkeypatch.setattr(Speculation, "slots", noting)
    monkeypatch.setattr(Speculation, "select", selecting)
    monkeypatch.setattr(speculation, "select_path", proposing)


@pytest.mark.parametrize(("target", "block"), [("default", 16), ("default", 1), ("chunks_of_3", 7), ("plain", 5)])
def test_a_block_may_be_cut_anywhere_across_chunks_and_windows(monkeypatch, target, block):
    model, training = lively_pair(torch.float32, {"block": block}, **TARGETS[target])
    prompts, chance = prompts_of([1, 2, 3, 4, 7, 13]), random.Random(0)
    truth = generate(model, prompts, 60 + block)
    propose_the_truth(monkeypatch, prompts, truth, lambda: chance.randint(0, block))
    assert speculate(model, training.drafter, prompts, 60) == [row[:60] for row in truth]


@pytest.mark.parametrize("right", [0, 2, 5])
def test_accepted_length_counts_the_accepted_proposals_and_the_targets_own_token(monkeypatch, right):
    (model, training), prompts, tally = lively_pair(), prompts_of([2, 5]), Tally()
    propose_the_truth(monkeypatch, prompts, generate(model, prompts, 20), lambda: right)
    speculate(model, training.drafter, prompts, 13, tally=tally)
    assert (tally.accepted_length, tally.tokens, tally.plain_steps) == (right + 1, 24, 12)


def test_rows_end_inside_a_block_at_eos_a_stop_or_the_limit(monkeypatch):
    (model, training), prompts = lively_pair(), prompts_of([3, 1, 10, 4])
    truth = generate(model, prompts, 20)
    endings = [{"eos_id": truth[0][3]}, {"eos_id": truth[1][0]}, {"stop": lambda row, new: len(new) == 3 * row + 1}]
    for ending, limit in [*((each, 12) for each in endings), ({}, 1), ({}, 0)]:
        with monkeypatch.context() as patch:
            propose_the_truth(patch, prompts, truth, lambda: 5)
            found = speculate(model, training.drafter, prompts, limit, **ending)
        assert found == generate(model, prompts, limit, **ending)


@torch.no_grad()
def test_the_cached_drafter_computes_what_it_did_in_training():
    model, training = lively_pair(draft={"candidates": 3}, vocab_size=3)
    rows = prompts_of([1, 6, 11, 4], 3)
    batch, lengths = Speculation(model, training.drafter, rows, Sampling(2.0), 0, Tally()), set()
    rows = [[*row, anchor] for row, anchor in zip(rows, batch.anchors, strict=True)]
    for step in range(6):
        found = batch.slots(model.embed(torch.tensor(batch.anchors)[:, None]))
        for row, states in zip(rows, found, strict=True):
            wanted = training.slots(torch.tensor([row]), torch.tensor([[len(row) - 1]]))[0]
            torch.testing.assert_close(states, wanted[0, 0])
        batch.advance()
        for row, new in zip(rows, batch.drawn, strict=True):
            row += new
            lengths.add(len(new))
        if step in (2, 4):
            batch.select(list(range(1, len(rows))))
            rows = rows[1:]
    assert len(lengths) > 2


@torch.no_grad()
def test_the_path_takes_the_best_successor_from_left_to_right():
    model, training = lively_pair(draft={"candidates": 8})
    drafter, embed = training.drafter, model.embed.weight
    drafter.selector.candidate.weight *= 30
    hidden = torch.randn(6, 5, 24, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    found = select_path(model, drafter, hidden, embed[:6, None], GREEDY, None).tokens
    for previous, (states, tokens) in enumerate(zip(hidden, found, strict=True)):
        for state, token in zip(states, tokens, strict=True):
            logits, candidates = model.head(state).topk(8)
            previous = candidates[(logits + drafter.selector(state, embed[previous][None], embed[candidates])).argmax()]
            assert token == previous
    assert (found != model.head(hidden).argmax(-1)).any()


@torch.no_grad()
def fit(model, prompt, samples, sampling):
    """The p-value of whole continuations, against their exact probabilities under the uncached target."""
    vocab, length = model.config.vocab, len(samples[0])
    every = torch.tensor([[*prompt, *rest] for rest in product(range(vocab), repeat=length)])
    shares = sampling.probabilities(model(every).logits[:, len(prompt) - 1 : -1])
    expected = shares.gather(2, every[:, len(prompt) :, None]).prod(1)[:, 0] * len(samples)
    seen = (torch.tensor(samples) @ vocab ** torch.arange(length).flip(0)).bincount(minlength=len(every)).double()
    if seen[expected == 0].any():
        return 0.0
    common = expected >= 5
    seen, expected = (torch.cat([each[common], each[~common].sum()[None]]) for each in (seen, expected))
    return chisquare(seen[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize(("sampling", "candidates"), [(Sampling(1.5), 2), (Sampling(2.0, 0.85), 3)])
def test_samples_follow_the_targets_distribution(sampling, candidates):
    # Five tokens cross a chunk's end, and hold a whole block, the token after it and the next block's start.
    model, training = lively_pair(draft={"block": 2, "layers": 1, "candidates": candidates}, vocab_size=3)
    tally = Tally()
    samples = speculate(model, training.drafter, [[1, 2]] * 4000, 5, sampling, seed=0, tally=tally)
    assert 1.3 < tally.accepted_length < 2.7  # proposals both stand and fall
    assert fit(model, [1, 2], samples, sampling) > 0.01
    assert fit(model, [1, 2], samples, Sampling(sampling.temperature * 1.5, sampling.top_p)) < 1e-4


def test_a_seed_repeats_a_sample():
    (model, training), prompts = lively_pair(torch.bfloat16), prompts_of([3, 6])
    first, again, other = (speculate(model, training.drafter, prompts, 8, Sampling(1), seed=n) for n in (1, 1, 2))
    assert first == again != other


def test_a_drafter_that_gives_nan_changes_nothing():
    (model, training), prompts = lively_pair(), prompts_of([3, 6])
    training.drafter.mask.data.fill_(torch.nan)
    assert speculate(model, training.drafter, prompts, 8) == generate(model, prompts, 8)
    assert speculate(model, training.drafter, prompts, 8, Sampling(1, 1e-9)) == generate(model, prompts, 8)


def test_a_drafter_of_another_architecture_is_refused():
    with pytest.raises(InputError, match="another architecture"):
        speculate(lively_model(chunk=3), lively_pair()[1].drafter, [[1]], 4)
