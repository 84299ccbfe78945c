import random

import pytest
import torch
from models import VARIANTS, lively_model, random_tokens

from ncp.model import Cache
from ncp.model.config import YarnConfig
from ncp.model.inference import cache as cache_module
from ncp.model.inference import tapes
from ncp.model.inference.generation import prefill
from ncp.model.stack import Taps


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a few tokens fill the storage, and roll-backs reach beyond it."""
    monkeypatch.setattr(tapes, "MARGIN", 1)
    monkeypatch.setattr(tapes, "SLACK", 2)
    monkeypatch.setattr(cache_module, "PIECE", 5)


@pytest.mark.parametrize("changes", [*VARIANTS.values(), {"yarn": YarnConfig(4.0, 16)}], ids=[*VARIANTS, "yarn"])
@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_any_steps_and_roll_backs_give_the_full_forward_pass(changes, batch, small_pieces):
    model, chance = lively_model(torch.float64, **changes), random.Random(batch)
    cache, rows = Cache(batch), [[] for _ in range(batch)]
    for step in range(24):
        width = chance.choice([1, 1, 2, 9])
        tokens = random_tokens(batch, width, seed=step)
        counts = [chance.choice([width, chance.randint(0, width)]) for _ in rows]
        logits = model.head(model.extend(cache, tokens, counts))
        for row, new, count, found in zip(rows, tokens.tolist(), counts, logits, strict=True):
            row += new[:count]
            if count:
                torch.testing.assert_close(found[:count], model(torch.tensor([row])).logits[0, -count:])
        if step % 4 == 3:
            rows = [row[: max(len(row) - chance.randint(0, 6), 0)] for row in rows]
            cache.roll_back([len(row) for row in rows])
    assert max(cache.lengths) > 3 * model.config.window


@torch.no_grad()
def test_the_concept_stack_runs_once_a_chunk():
    model, cache, calls = lively_model(), Cache(1), []
    model.concepts.stack.register_forward_pre_hook(lambda _, args: calls.append(args[0].shape[1]))
    for token in random_tokens(14, 1):
        model.extend(cache, token[None])
    assert calls == [1, 1, 1]


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_long_rows_can_be_rolled_back_and_selected_at_will(seed, small_pieces):
    model, chance = lively_model(torch.float64, window=2, chunk=2), random.Random(seed)
    cache, rows = Cache(3), [[], [], []]
    for step in range(16):
        tokens = random_tokens(3, width := chance.choice([1, 3, 17]), seed=step)
        counts = [width, chance.randint(1, width), 1]
        logits = model.head(model.extend(cache, tokens, counts))
        rows = [row + new[:count] for row, new, count in zip(rows, tokens.tolist(), counts, strict=True)]
        for row, count, found in zip(rows, counts, logits, strict=True):
            torch.testing.assert_close(found[:count], model(torch.tensor([row])).logits[0, -count:])
        rows = [row[: max(len(row) - chance.choice([0, 0, 0, 1, 3, 12]), 0)] for row in rows]
        cache.roll_back([len(row) for row in rows])
        cache.select(chosen := chance.choices(range(3), k=3))
        rows = [rows[each] for each in chosen]


@torch.no_grad()
def test_a_long_prompt_is_read_in_pieces_with_the_same_results(small_pieces):
    model, prompts = lively_model(torch.float64), [random_tokens(1, length)[0].tolist() for length in (23, 5, 11)]
    widths = []
    hook = model.encoder.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    _, logits = prefill(model, prompts, taps := Taps([0]))
    hook.remove()
    assert widths == [5, 5, 5, 5, 3]
    for row, prompt in enumerate(prompts):
        hidden, _ = model.hidden(model.embed(torch.tensor([prompt])), whole := Taps([0]))
        torch.testing.assert_close(logits[row], model.head(hidden[0, -1]))
        for ours, theirs in (taps.outputs[0], whole.outputs[0]), (taps.forecast, whole.forecast):
            torch.testing.assert_close(ours[row, : len(prompt)], theirs[0])


@torch.no_grad()
def test_memory_grows_in_full_attention_layers_alone():
    def sizes(model, length):
        cache, _ = prefill(model, [random_tokens(1, length)[0].tolist()])
        for token in random_tokens(9, 1):
            model.extend(cache, token[None])
        held = [(store.reach, tape.values.numel()) for store, _ in cache.stores() for tape in store.tapes.values()]
        return [sum(size for reach, size in held if (reach is None) == is_full) for is_full in (False, True)]

    short, long = (sizes(lively_model(), length) for length in (2048, 4096))
    assert long == [short[0], 2 * short[1]]


def test_a_cache_cannot_roll_forward():
    with pytest.raises(ValueError, match="roll"):
        Cache(2).roll_back([0, 1])
