"""Speculative decoding: a drafter proposes, the target verifies, and the output is the target's own."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.attention import masked_attention
from ...settings import require
from ..block import Attend
from ..inference import generation
from ..inference.generation import GREEDY, Sampling, Stop, StopIds, finite
from ..inference.tapes import Tape, positions_from
from ..network import LanguageModel
from ..stack import Taps
from .network import Drafter

#: Steps of plain decoding that `speedup` times.
TIMED_STEPS = 16


@dataclass
class Tally:
    """What speculation achieved. A row's first token comes from the prompt's own pass, and is left out."""

    #: Blocks verified, summed over the rows.
    blocks: int = 0
    #: Tokens that they gave: the accepted proposals, and one more a block from the target itself.
    tokens: int = 0
    #: Passes that plain decoding would have needed.
    plain_steps: int = 0
    #: Spent on drafting and verifying.
    seconds: float = 0.0

    @property
    def accepted_length(self) -> float:
        return self.tokens / self.blocks if self.blocks else float("nan")


class Proposal(NamedTuple):
    #: [B, block]
    tokens: Tensor
    #: [B, block, K]: what each token was drawn from, and with which probabilities, given the tokens before it.
    candidates: Tensor
    shares: Tensor


class DraftCache:
    """The keys and values of the drafter's context. Slots lie behind it, until later context overwrites them."""

    is_few = True

    def __init__(self, drafter: Drafter) -> None:
        self.block = drafter.config.block
        self.tapes = [(Tape(), Tape()) for _ in drafter.blocks]

    def seek(self, starts: Sequence[int], count: int, anchors: Sequence[int], device: torch.device) -> None:
        """The next `count` states of row b sit at starts[b] onwards, and count only below anchors[b]."""
        self.fresh, self.slots = positions_from(starts, count, device), positions_from(anchors, self.block, device)
        self.positions = torch.cat([self.fresh, self.slots], 1)
        self.end = max(anchors) + self.block
        self.room = max(self.end, max(starts) + count)
        self.mask = None
        if min(anchors) < max(anchors):
            self.mask = (torch.arange(self.end, device=device) <= self.slots[:, -1:])[:, None, None]

    def attend(self, layer: int) -> Attend:
        return partial(self._attend, self.tapes[layer])

    def _attend(self, tapes: tuple[Tape, Tape], query: Tensor, key: Tensor, value: Tensor, _: int | None) -> Tensor:
        for tape, new in zip(tapes, (key, value), strict=True):
            tape.write(self.fresh, new[:, : -self.block], self.room)
            tape.write(self.slots, new[:, -self.block :], self.room)
        key, value = (tape.values[:, : self.end] for tape in tapes)
        return masked_attention(query[:, -self.block :], key, value, self.mask)

    def select(self, rows: Sequence[int]) -> None:
        for tape in chain(*self.tapes):
            tape.select(rows)


def select_path(
    model: LanguageModel,
    drafter: Drafter,
    hidden: Tensor,
    anchors: Tensor,
    sampling: Sampling,
    generator: torch.Generator | None,
) -> Proposal:
    """Takes the slots' states [B, block, D] and the anchors' embeddings [B, 1, D].

    Every slot chooses a successor for each candidate of the slot before, all at once; the path then follows these.
    """
    logits, candidates = model.head(hidden).topk(drafter.config.candidates)
    embedded = model.embed(candidates)
    previous = torch.cat([anchors[:, None].expand_as(embedded[:, :1]), embedded[:, :-1]], 1)
    # Whatever a damaged drafter computes, the target must get a distribution to verify against.
    scores = (logits[:, :, None] + drafter.selector(hidden, previous, embedded)).nan_to_num(0, 0, 0)
    successors = sampling.draw(scores.flatten(0, 2), generator).view(scores.shape[:3])
    steps = [successors.new_zeros(len(hidden), 1)]
    for slot in successors.unbind(1):
        steps.append(slot.gather(1, steps[-1]))
    path = torch.stack(steps, 1)
    shares = sampling.probabilities(scores.take_along_dim(path[:, :-1, :, None], 2)[:, :, 0])
    return Proposal(candidates.gather(2, path[:, 1:])[..., 0], candidates, shares)


def verify(
    logits: Tensor, proposal: Proposal, sampling: Sampling, generator: torch.Generator | None
) -> list[list[int]]:
    """Each row's accepted proposals and one token more, given the target's logits [B, block + 1, vocabulary].

    A token drawn with probability q stands with probability min(1, p / q), and the first that falls is drawn
    again from max(p - q, 0). Together they follow p, whatever q is.
    """
    tokens = proposal.tokens
    if sampling.temperature == 0:
        best = logits.argmax(-1)
        accepted = (best[:, :-1] == tokens).cumprod(1).sum(1, keepdim=True)
        last = best.gather(1, accepted)
    else:
        wanted = sampling.probabilities(logits)
        offered = torch.zeros_like(wanted).scatter_(2, proposal.candidates, proposal.shares)  # none after the block
        p, q = (each.gather(2, tokens[..., None])[..., 0] for each in (wanted, offered))
        chance = torch.rand(p.shape, generator=generator, device=p.device, dtype=p.dtype)
        accepted = (chance * q < p).cumprod(1).sum(1, keepdim=True)
        p, q = (each.take_along_dim(accepted[..., None], 1)[:, 0] for each in (wanted, offered))
        lacking = (p - q).clamp(min=0)
        # Rounding alone can reject a token where p is q, and then nothing is lacking.
        last = torch.multinomial(torch.where(lacking.sum(1, keepdim=True) > 0, lacking, p), 1, generator=generator)
    return [[*row[:count], token] for *row, count, token in torch.cat([tokens, accepted, last], 1).tolist()]


class Speculation:
    """A batch under way. The cache holds all of each row but its anchor, and `taps` what the drafter reads next."""

    def __init__(
        self,
        model: LanguageModel,
        drafter: Drafter,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        seed: int | None,
        tally: Tally,
    ) -> None:
        self.tally = tally
        self.model, self.drafter, self.sampling, self.device = model, drafter, sampling, model.head.weight.device
        self.generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        self.taps, self.starts, self.context = Taps(drafter.tapped), [0] * len(prompts), DraftCache(drafter)
        self.cache, logits = generation.prefill(model, prompts, self.taps)
        self.anchors: list[int] = sampling.draw(finite(logits), self.generator).tolist()
        self.drawn = [[token] for token in self.anchors]

    def slots(self, embedded: Tensor) -> Tensor:
        """The drafter's final states [B, block, D], for the anchors' embeddings."""
        lengths, outputs, forecast = self.cache.lengths, self.taps.outputs, self.taps.forecast
        last = [length - start - 1 for start, length in zip(self.starts, lengths, strict=True)]
        if forecast is not None:
            forecast = forecast[list(range(len(last))), last][:, None]
        count = max(last) + 1
        self.context.seek(self.starts, count, lengths, self.device)
        return self.drafter([each[:, :count] for each in outputs], embedded, forecast, self.context)[:, 0]

    def advance(self) -> None:
        """Drafts and verifies one block."""
        started = time.perf_counter()
        model, anchors = self.model, torch.tensor(self.anchors, device=self.device)[:, None]
        embedded = model.embed(anchors)
        proposal = select_path(model, self.drafter, self.slots(embedded), embedded, self.sampling, self.generator)
        self.taps, self.starts = Taps(self.drafter.tapped), self.cache.lengths
        hidden = model.extend(self.cache, torch.cat([anchors, proposal.tokens], 1), taps=self.taps)
        new = verify(finite(model.head(hidden)), proposal, self.sampling, self.generator)
        self.cache.roll_back([start + len(tokens) for start, tokens in zip(self.starts, new, strict=True)])
        self.drawn, self.anchors = new, [tokens[-1] for tokens in new]
        self.tally.blocks += len(new)
        self.tally.seconds += time.perf_counter() - started

    def select(self, rows: list[int]) -> None:
        self.cache.select(rows)
        self.context.select(rows)
        self.anchors, self.starts = [self.anchors[row] for row in rows], [self.starts[row] for row in rows]
        self.taps.outputs = [each[rows] for each in self.taps.outputs]
        self.taps.forecast = None if self.taps.forecast is None else self.taps.forecast[rows]


@torch.inference_mode()
def stream(
    model: LanguageModel,
    drafter: Drafter,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampling: Sampling = GREEDY,
    eos_id: StopIds = None,
    seed: int | None = None,
    stop: Stop | None = None,
    tally: Tally | None = None,
) -> Iterator[tuple[int, int]]:
    """As `generation.stream`: the same tokens when greedy, and the same distribution when sampling."""
    require(drafter.target_config == model.config, "the drafter was built for a model of another architecture")
    if not len(prompts) or max_tokens < 1:
        return
    counts = tally or Tally()
    steps_before = counts.plain_steps

    def count(earlier: int) -> None:
        counts.tokens += earlier > 0
        counts.plain_steps = max(counts.plain_steps, steps_before + earlier)

    batch = Speculation(model, drafter, prompts, sampling, seed, counts)
    yield from generation.decode(batch, max_tokens, eos_id, stop, count)


def speculate(
    model: LanguageModel,
    drafter: Drafter,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampling: Sampling = GREEDY,
    eos_id: StopIds = None,
    seed: int | None = None,
    stop: Stop | None = None,
    tally: Tally | None = None,
) -> list[list[int]]:
    """The new tokens of each prompt. What it achieved is added to `tally`."""
    drawn = stream(model, drafter, prompts, max_tokens, sampling, eos_id, seed, stop, tally)
    return generation.by_row(drawn, len(prompts))


def speedup(model: LanguageModel, prompts: Sequence[Sequence[int]], sampling: Sampling, tally: Tally) -> float:
    """Over plain cached decoding, of which only a few steps are timed. The prompts' pass is left out of both."""
    rows = [max(prompts, key=len)] * len(prompts)
    tokens = generation.stream(model, rows, 2 + TIMED_STEPS, sampling, seed=0)
    list(islice(tokens, 2 * len(rows)))  # the prompts, and one step to warm up
    started = time.perf_counter()
    list(tokens)
    return (time.perf_counter() - started) / TIMED_STEPS * tally.plain_steps / tally.seconds
