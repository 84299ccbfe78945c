"""The drafter and its losses, against their definitions written out slot by slot."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from drafters import SMALL_DRAFT, lively_pair
from measure import peak_bytes
from models import PLAIN, SMALL, lively_model, random_tokens
from scipy.stats import chisquare

from ncp.errors import InputError
from ncp.launch.recipe import load_recipe
from ncp.model import Labels
from ncp.model.drafter.config import evenly_spaced
from ncp.model.drafter.distillation import DraftTraining, choose_blocks, distil
from ncp.model.drafter.network import Drafter, first_values
from ncp.model.rope import rope_tables
from ncp.model.stack import Taps
from ncp.model.weights import fill


def mixed(mixer, x):
    rows = []
    for j in range(len(x)):
        change = 0.1 * torch.tanh(mixer.adapt.weight @ mixer.narrow.weight @ x[j])
        by_own, by_previous = change.repeat_interleave(mixer.group).chunk(2)
        rows.append((mixer.own + by_own) * x[j] + (mixer.previous + by_previous) * x[max(j - 1, 0)])
    return torch.stack(rows)


def one_block(model, drafter, row, anchor):
    """The target is shown nothing from the anchor on, so whatever equals this cannot have looked ahead."""
    config, size, taps = model.config, drafter.config.block, Taps(drafter.tapped)
    _, concepts = model.hidden(model.embed(row[None, :anchor]), taps)
    context = drafter.context_norm(drafter.context(torch.cat(taps.outputs, -1)[0]))
    x = torch.stack([model.embed.weight[row[anchor]], *[drafter.mask] * (size - 1)])
    rope = rope_tables(config, torch.arange(anchor + size)[None], True, x.dtype)
    for block in drafter.blocks:
        if drafter.config.concept and anchor >= config.chunk:
            forecast = concepts.signals.forecast[0, anchor // config.chunk - 1]
            x = x + block.concept_gate.tanh() * block.concept_norm(forecast)
        both = torch.cat([context, mixed(block.mixers[0], x)])
        query, key, value = (each[0] for each in block.attention.project(both[None], rope))
        shares = (torch.einsum("qhd,khd->hqk", query[anchor:], key) / config.head_size**0.5).softmax(-1)
        attended = block.attention.output(torch.einsum("hqk,khd->qhd", shares, value).flatten(1))
        x = x + mixed(block.mixers[1], block.attention_norm(attended))
        x = x + mixed(block.mixers[3], block.feed_forward_norm(block.feed_forward(mixed(block.mixers[2], x))))
    return drafter.norm(x)


def row_losses(model, drafter, row, anchors):
    embed, selector, slots, paths = model.embed.weight, drafter.selector, 0, 0
    teacher = model(row[None]).logits[0].softmax(-1)
    for anchor in anchors:
        for j, state in enumerate(one_block(model, drafter, row, anchor)[: len(row) - 1 - anchor]):
            logits, weight = model.head(state), math.exp(-j / 7)
            true = F.one_hot(row[anchor + j + 1], len(logits))
            wanted = true if drafter.config.labels == "text" else teacher[anchor + j]
            slots = slots - weight * (wanted * logits.log_softmax(0)).sum()
            best, candidates = logits.detach().topk(drafter.config.candidates)
            before = selector.previous(embed[row[anchor + j]]) * selector.state(state).sigmoid()
            scores = best + (embed[candidates] @ selector.candidate.weight) @ before / len(before) ** 0.5
            paths = paths - weight * (wanted[candidates] * scores.log_softmax(0)).sum()
    return torch.stack([slots, paths])


@pytest.mark.parametrize(
    ("changes", "draft"),
    [
        ({}, {"anchors": 99}),
        ({"chunk": 3}, {"labels": "text", "candidates": 20}),
        ({}, {"concept": False}),
        (PLAIN, {}),
    ],
)
def test_all_blocks_in_one_pass_have_the_losses_and_gradients_of_each_alone(changes, draft):
    model, training = lively_pair(draft=draft, **changes)
    tokens, drafter = random_tokens(2, 12), training.drafter
    blocks = choose_blocks(tokens, Labels.of(tokens), drafter.config, seed=0)
    found = torch.stack(training(tokens, Labels.of(tokens), blocks), 1)
    rows = zip(tokens, blocks.anchors.tolist(), strict=True)
    wanted = torch.stack([row_losses(model, drafter, row, [a for a in anchors if a < 11]) for row, anchors in rows])
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-6)
    gradients = [torch.autograd.grad(each.sum(), list(drafter.parameters())) for each in (found, wanted)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)
    assert all(each.any() for each in gradients[0])


def test_taps_hold_what_the_next_layer_is_given():
    model, taps, given = lively_model(decoder_layers=4), Taps([0, 2]), []
    for block in model.decoder.stack.blocks[1::2]:
        block.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0]))
    model.hidden(model.embed(random_tokens(2, 9)), taps)
    torch.testing.assert_close(taps.outputs, given, rtol=0, atol=0)


def test_distilling_holds_one_slice_of_logits_and_gives_the_same_in_slices():
    generator = torch.Generator().manual_seed(0)
    hidden, teacher, head = (torch.randn(rows, 8, generator=generator) for rows in (1000, 1000, 2000))
    hidden.requires_grad_()

    def gradient(rows):
        return torch.autograd.grad(distil(hidden, head, teacher, torch.ones(1000), 4, rows).losses.sum(), hidden)

    whole = F.cross_entropy(hidden @ head.T, (teacher @ head.T).softmax(1), reduction="sum")
    torch.testing.assert_close(gradient(32), torch.autograd.grad(whole, hidden), rtol=1e-4, atol=1e-4)
    assert peak_bytes(lambda: gradient(32), torch.device("cpu")) < 6 * 32 * 2000 * 4


def test_anchors_are_distinct_even_and_follow_from_the_seed_and_the_row_alone():
    tokens = random_tokens(2000, 30)

    def anchors(rows, seed=0):
        return choose_blocks(rows, Labels.of(rows), SMALL_DRAFT, seed).anchors

    drawn = anchors(tokens)
    assert all(len(set(row)) == 7 for row in drawn.tolist())
    counts = drawn.flatten().bincount(minlength=30)
    assert counts[0] == counts[29] == 0 and chisquare(counts[1:29].double()).pvalue > 1e-3
    assert torch.equal(anchors(tokens[5:8].flip(0)), drawn[5:8].flip(0))
    assert not (anchors(tokens, seed=1) == drawn).all(1).any()


def test_only_counted_tokens_are_anchored_or_learned():
    tokens, positions = random_tokens(2, 20), torch.arange(20).expand(2, -1)
    labels = Labels.of(tokens, real=positions < torch.tensor([[14], [0]]), counted=positions >= 10)
    blocks = choose_blocks(tokens, labels, SMALL_DRAFT, 0)
    used = blocks.weights > 0
    assert sorted(blocks.anchors[used.any(2)].tolist()) == [9, 10, 11, 12]
    assert used.sum() == 4 + 3 + 2 + 1 and blocks.places[used].max() == 12


def test_a_new_drafter_is_decoder_layers_whose_additions_do_nothing():
    model = lively_model(decoder_layers=5)
    state, training = model.state_dict(), DraftTraining(model.config, SMALL_DRAFT)
    weights = SimpleNamespace(rows=lambda name, _, start, stop: state[name][start:stop])
    fill(training, first_values(training, training.drafter, 0, weights))
    x = torch.randn(2, 5, 24, generator=torch.Generator().manual_seed(0))
    rope = rope_tables(model.config, torch.arange(5)[None], True, x.dtype)

    def attend(query, key, value, window):
        return query * key + value

    for block, source in zip(training.drafter.blocks, model.decoder.stack.blocks[1::2], strict=True):
        torch.testing.assert_close(block(x, rope, attend, x[:, :0], x[:, :1]), source(x, rope, attend))
    assert not training.drafter.selector(x[:, 0], x, x).any()


def test_the_released_recipe_has_the_released_sizes():
    recipe = load_recipe("draft-8.9b", ["train.init_from=target"])
    with torch.device("meta"):
        drafter = Drafter(recipe.model, recipe.draft)
    sizes = {name: each.numel() for name, each in drafter.named_parameters()}
    assert round(sum(sizes.values()) / 1e9, 1) == 1.1
    assert sum(size for name, size in sizes.items() if "concept" in name) == 40_960
    assert drafter.tapped == [1, 4, 7, 10, 13]


def test_evenly_spaced_layers_are_distinct_and_exist():
    for depth in range(1, 20):
        for count in range(1, depth + 1):
            assert len(set(evenly_spaced(count, depth)) & set(range(depth))) == count


@pytest.mark.parametrize(
    ("target", "draft", "message"),
    [
        ({}, {"layers": 3}, "2 decoder layers"),
        (PLAIN, {}, "draft.concept=false"),
        ({}, {"mixer_group": 16}, "must divide"),
        ({}, {"candidates": 54}, "vocabulary"),
        ({}, {"labels": "txt"}, "did you mean text"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(target, draft, message):
    with pytest.raises(InputError, match=message):
        Drafter(replace(SMALL, **target), replace(SMALL_DRAFT, **draft))
