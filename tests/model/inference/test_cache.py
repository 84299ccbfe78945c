import random

import pytest
import torch
from models import VARIANTS, lively_model, random_tokens

from ncp.model import Cache
from ncp.model.config import YarnConfig


@pytest.mark.parametrize("changes", [*VARIANTS.values(), {"yarn": YarnConfig(4.0, 16)}], ids=[*VARIANTS, "yarn"])
@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_any_steps_and_roll_backs_give_the_full_forward_pass(changes, batch):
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


def test_a_cache_cannot_roll_forward():
    with pytest.raises(ValueError, match="roll"):
        Cache(2).roll_back([0, 1])
