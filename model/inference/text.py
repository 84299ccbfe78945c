"""A model with its tokenizer: text in, text out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ...data.tokenize.tokenizer import Tokenizer
from ...settings import require
from ..drafter import speculation
from ..drafter.loading import load_drafter
from ..drafter.network import Drafter
from ..drafter.speculation import Tally
from ..network import LanguageModel
from ..storage.loading import build_model, context_length, open_model, placement, verify_weights
from ..storage.tokenizer import model_tokenizer
from . import generation
from .generation import GREEDY, Sampling


@dataclass
class TextModel:
    model: LanguageModel
    tokenizer: Tokenizer
    #: The length of sequence that the model is meant for.
    context: int
    #: If there is one, it speeds up `stream` and `generate`, and `tally` sums what it achieves.
    drafter: Drafter | None = None
    tally: Tally = field(default_factory=Tally)

    @classmethod
    def load(
        cls,
        name: str | Path,
        device: torch.device | str | None = None,
        precision: str | None = None,
        tokenizer: str | None = None,
        draft: str | Path | None = None,
        trust_code: bool = False,
    ) -> "TextModel":
        """By default on the GPU in bf16, or else on the CPU in float32."""
        stored = open_model(name, trust_code)
        loaded = model_tokenizer(stored, tokenizer)
        verify_weights(stored)
        place = placement(device, precision)
        drafter = None if draft is None else load_drafter(draft, stored, *place)
        return cls(build_model(stored, *place), loaded, context_length(stored), drafter)

    def encode(self, prompt: str) -> list[int]:
        """An empty prompt is the start of a document."""
        return self.tokenizer.encode_prompt(prompt) or self.tokenizer.empty_prompt

    def pieces(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of new tokens as they come."""
        return self.tokenizer.stream(tokens, prompt[-1])

    def tokens(
        self, rows: Sequence[Sequence[int]], max_tokens: int, sampling: Sampling = GREEDY, seed: int | None = None
    ) -> Iterator[tuple[int, int]]:
        """Yields (the row's place in the batch, a new token)."""
        request = rows, max_tokens, sampling, self.tokenizer.stop_ids, seed
        if self.drafter is None:
            return generation.stream(self.model, *request)
        return speculation.stream(self.model, self.drafter, *request, tally=self.tally)

    def stream(
        self, prompt: str, max_tokens: int, sampling: Sampling = GREEDY, seed: int | None = None
    ) -> Iterator[str]:
        ids = self.encode(prompt)
        return self.pieces(ids, (token for _, token in self.tokens([ids], max_tokens, sampling, seed)))

    def generate(
        self, prompts: Sequence[str], max_tokens: int, sampling: Sampling = GREEDY, seed: int | None = None
    ) -> list[str]:
        """The continuation of each prompt, decoded as one batch."""
        require(not isinstance(prompts, str), "generate takes a list of prompts, and stream takes one")
        rows = [self.encode(prompt) for prompt in prompts]
        new = generation.by_row(self.tokens(rows, max_tokens, sampling, seed), len(rows))
        return ["".join(self.pieces(row, tokens)) for row, tokens in zip(rows, new, strict=True)]
