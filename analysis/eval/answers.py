"""What benchmarks ask of a model, a batch at a time: how likely a continuation is, or one of its own."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...data.tokenize.tokenizer import Tokenizer
from ...kernels.backend import widen
from ...model.inference.generation import Sampling, finite, generate, padded
from ...model.network import LanguageModel

BATCH_TOKENS = 16384
#: Logits are formed for this many positions at a time.
HEAD_ROWS = 1024
Tokens = tuple[int, ...]


class Question(NamedTuple):
    #: The model's input.
    tokens: Tokens
    #: Each is scored as the targets of the last positions. Choices of one token thus share a forward pass.
    endings: list[Tokens]


class Writing(NamedTuple):
    max_tokens: int
    until: tuple[str, ...]
    sampling: Sampling


def batches(lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """Places of rows of similar length. The longest come first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    start = 0
    while start < len(order):
        rows = max(batch_tokens // lengths[order[start]], 1)
        yield order[start : start + rows]
        start += rows


def score(questions: list[Question], model: LanguageModel) -> list[list[tuple[float, bool]]]:
    """Each ending's log-probability, and whether greedy decoding would write it."""
    device = model.head.weight.device
    hidden, _ = model.hidden(model.embed(padded([each.tokens for each in questions], device)))
    endings = [(row, len(each.tokens), ending) for row, each in enumerate(questions) for ending in each.endings]
    places = [(row, end - len(ending) + at, token) for row, end, ending in endings for at, token in enumerate(ending)]
    found = []
    for rows, positions, targets in (part.T for part in torch.tensor(places, device=device).split(HEAD_ROWS)):
        logits = finite(widen(model.head(hidden[rows, positions])))
        chances = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
        found.append(torch.stack([chances, logits.argmax(-1) == targets], 1))
    parts = iter(torch.cat(found).cpu().double().split([len(ending) for *_, ending in endings]))
    return [
        [(float(part[:, 0].sum()), bool(part[:, 1].all())) for _, part in zip(each.endings, parts, strict=False)]
        for each in questions
    ]


def write(
    prompts: list[list[int]],
    writing: Writing,
    seed: int,
    tokenizer: Tokenizer,
    model: LanguageModel,
) -> list[list[int]]:
    """Each prompt's new tokens, up to the one that completes a stop string."""
    # A token has at least one byte.
    reach = max((len(each.encode()) for each in writing.until), default=0) + 1

    def stop(row: int, new: list[int]) -> bool:
        previous, *tail = [prompts[row][-1], *new][-reach:]
        return any(each in tokenizer.decode(tail, previous) for each in writing.until)

    return generate(model, prompts, writing.max_tokens, writing.sampling, tokenizer.stop_ids, seed, stop)
