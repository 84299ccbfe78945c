"""Cached decoding of token ids: batches of unequal prompts, greedy or sampled."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.backend import widen
from ...settings import require
from ..network import LanguageModel
from ..stack import Taps
from .cache import Cache, refuse_uncacheable

#: (the prompt's place in the batch, its new tokens so far) -> whether they are complete.
Stop = Callable[[int, list[int]], bool]
#: The id or ids that end a row.
StopIds = int | Collection[int] | None


@dataclass(frozen=True)
class Sampling:
    #: 0 takes the likeliest token.
    temperature: float = 0.0
    #: Only the fewest likeliest tokens whose probabilities reach this sum are drawn from.
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.temperature < math.inf, f"the temperature must be 0 or more, not {self.temperature}")
        require(0 < self.top_p <= 1, f"top-p must be above 0 and at most 1, not {self.top_p}")

    def probabilities(self, logits: Tensor) -> Tensor:
        """The distribution that tokens are drawn from, over the last axis. At temperature 0 it is one-hot."""
        logits = widen(logits)
        if self.temperature == 0:
            return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
        # With the largest at 0, no temperature is small enough to overflow.
        temperature = max(self.temperature, torch.finfo(logits.dtype).tiny)
        shares = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
        if self.top_p == 1:
            return shares
        ranked, order = shares.sort(dim=-1, descending=True, stable=True)
        before = F.pad(ranked.cumsum(-1)[..., :-1], (1, 0), value=-1.0)
        return F.normalize(shares.scatter(-1, order, ranked * (before < self.top_p)), p=1, dim=-1)

    def draw(self, logits: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """[B, vocabulary] -> [B]"""
        if self.temperature == 0:
            return logits.argmax(-1)
        return torch.multinomial(self.probabilities(logits), 1, generator=generator)[:, 0]


GREEDY = Sampling()


def finite(logits: Tensor) -> Tensor:
    """The likeliest of logits that are not numbers would be a token like any other."""
    broken = logits.amax(-1).isfinite().logical_not().any()
    require(not broken, "the model's logits are not finite: its training diverged, so take an earlier checkpoint")
    return logits


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """On the right, where padding shifts no chunk and no real token sees it."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device=device)


@torch.no_grad()
def prefill(model: LanguageModel, prompts: Sequence[Sequence[int]], taps: Taps | None = None) -> tuple[Cache, Tensor]:
    """A cache that holds the prompts, and the logits [B, vocabulary] of the token after each."""
    vocab = model.config.vocab
    require(all(len(prompt) for prompt in prompts), "a prompt needs at least one token")
    require(
        all(0 <= token < vocab for prompt in prompts for token in prompt),
        f"a prompt has an id outside the model's vocabulary of {vocab:,}",
    )
    refuse_uncacheable(model)
    cache, lengths = Cache(len(prompts)), [len(prompt) for prompt in prompts]
    lasts, start = dict[int, Tensor](), 0
    for hidden in cache.read(model, padded(prompts, model.head.weight.device), lengths, taps):
        ending = (row for row, length in enumerate(lengths) if start < length <= start + hidden.shape[1])
        lasts |= {row: hidden[row, lengths[row] - start - 1].clone() for row in ending}
        start += hidden.shape[1]
    return cache, model.head(torch.stack([lasts[row] for row in range(len(prompts))]))


class Decoding(Protocol):
    """A batch of rows under way."""

    #: What each row was last given: any number of tokens, or none.
    drawn: list[list[int]]

    def advance(self) -> None: ...

    def select(self, rows: list[int]) -> None: ...


class OneByOne:
    def __init__(
        self, model: LanguageModel, prompts: Sequence[Sequence[int]], sampling: Sampling, seed: int | None
    ) -> None:
        self.model, self.sampling, self.device = model, sampling, model.head.weight.device
        self.generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        self.cache, logits = prefill(model, prompts)
        self.newest: list[int] = sampling.draw(finite(logits), self.generator).tolist()
        self.drawn, self.phase = [[token] for token in self.newest], self.cache.lengths[0]

    def advance(self) -> None:
        # A row first waits until its chunks end when the others' do, so the concept stack runs once for them all.
        model, chunk = self.model, self.model.config.chunk if self.model.config.has_concepts else 1
        counts = [int((length - self.phase) % chunk == 0) for length in self.cache.lengths]
        self.phase += 1
        hidden = model.extend(self.cache, torch.tensor(self.newest, device=self.device)[:, None], counts)
        tokens = self.sampling.draw(finite(model.head(hidden[:, 0])), self.generator).tolist()
        self.drawn = [[token] * count for token, count in zip(tokens, counts, strict=True)]
        self.newest = [new[0] if new else old for new, old in zip(self.drawn, self.newest, strict=True)]

    def select(self, rows: list[int]) -> None:
        self.cache.select(rows)
        self.newest = [self.newest[row] for row in rows]


def decode(
    batch: Decoding,
    max_tokens: int,
    eos_id: StopIds,
    stop: Stop | None,
    on_token: Callable[[int], None] = lambda earlier: None,
) -> Iterator[tuple[int, int]]:
    """The one decoding loop. For each token that is used, EOS too, `on_token` gets the number before it in its row."""
    stop_ids = eos_id if isinstance(eos_id, Collection) else [eos_id]
    rows, new = list(range(len(batch.drawn))), [list[int]() for _ in batch.drawn]
    while True:
        going = []
        for place, (row, tokens) in enumerate(zip(rows, batch.drawn, strict=True)):
            for token in tokens:
                on_token(len(new[row]))
                if token in stop_ids:
                    break
                new[row].append(token)
                yield row, token
                if len(new[row]) == max_tokens or (stop is not None and stop(row, new[row])):
                    break
            else:
                going.append(place)
        if not going:
            return
        if len(going) < len(rows):
            batch.select(going)
            rows = [rows[place] for place in going]
        batch.advance()


@torch.inference_mode()
def stream(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampling: Sampling = GREEDY,
    eos_id: StopIds = None,
    seed: int | None = None,
    stop: Stop | None = None,
) -> Iterator[tuple[int, int]]:
    """Yields (the prompt's place in the batch, a new token) as each is drawn. EOS ends a row and is not yielded."""
    if len(prompts) and max_tokens > 0:
        yield from decode(OneByOne(model, prompts, sampling, seed), max_tokens, eos_id, stop)


def by_row(drawn: Iterable[tuple[int, int]], rows: int) -> list[list[int]]:
    new: list[list[int]] = [[] for _ in range(rows)]
    for row, token in drawn:
        new[row].append(token)
    return new


def generate(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampling: Sampling = GREEDY,
    eos_id: StopIds = None,
    seed: int | None = None,
    stop: Stop | None = None,
) -> list[list[int]]:
    """The new tokens of each prompt."""
    return by_row(stream(model, prompts, max_tokens, sampling, eos_id, seed, stop), len(prompts))
