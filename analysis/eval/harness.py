"""Our models as lm-eval's language model. Prompts are split and cut as in its transformers back end."""

from collections import defaultdict
from functools import partial
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ...data.tokenize.tokenizer import shared_length
from ...model.inference.generation import Sampling
from ...model.inference.text import TextModel
from ...settings import require
from .answers import Question, Tokens, Writing, batches, score, write
from .worker_pool import WorkerPool

#: Options of transformers' `generate`, with the value at which they change nothing.
NEUTRAL = {"num_beams": 1, "repetition_penalty": 1.0, "top_k": 0, "min_p": 0, "num_return_sequences": 1}


def writing_of(options: dict[str, Any], context: int) -> Writing:
    given: dict[str, Any] = dict(normalize_gen_kwargs(options))
    max_tokens, until, sampled = given.pop("max_gen_toks"), given.pop("until"), given.pop("do_sample")
    temperature, top_p = float(given.pop("temperature", 1.0)), float(given.pop("top_p", 1.0))
    for key, value in given.items():
        changes_nothing = value in (None, NEUTRAL.get(key)) or (key in ("top_k", "min_p") and not sampled)
        require(changes_nothing, f"generation_kwargs has {key} = {value!r}, which is not implemented")
    require(
        max_tokens < context,
        f"up to {max_tokens:,} new tokens leave no room for a prompt in a context of {context:,}: raise --context",
    )
    return Writing(max_tokens, tuple(filter(None, until)), Sampling(temperature, top_p) if sampled else Sampling())


class Harness(TemplateLM):
    def __init__(self, loaded: TextModel, workers: WorkerPool, label: str, batch_tokens: int, seed: int) -> None:
        super().__init__()
        self.workers, self.label, self.batch_tokens, self.seed = workers, label, batch_tokens, seed
        self.loaded, self.context = loaded, loaded.context
        #: Requests whose prompt lost its start.
        self.truncated = 0

    @property
    def eot_token_id(self) -> int:
        return self.loaded.tokenizer.empty_prompt[-1]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        return self.loaded.tokenizer.encode_prompt(string)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        """An answer may merge with its prompt's last tokens. These are then scored, and in every choice alike."""
        wholes, given = [], dict[str, list[int]]()
        for prompt, answer in (request.args for request in requests):
            require(answer, "an answer is empty")
            wholes.append(whole := self.tok_encode(prompt + answer))
            before = given[prompt] if prompt in given else self.tok_encode(prompt.rstrip())
            given[prompt] = before[: shared_length(before, whole[:-1])]
        # An answer without a prompt may begin with its own BOS, which is then given and not scored.
        starts = (
            given[request.args[0]] or ([self.eot_token_id] if whole[:-1][:1] == [self.eot_token_id] else [])
            for request, whole in zip(requests, wholes, strict=True)
        )
        return self._loglikelihood_tokens(
            [(None, start, whole[len(start) :]) for start, whole in zip(starts, wholes, strict=True)]
        )

    def _loglikelihood_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        asked: dict[Tokens, dict[int, Tokens]] = defaultdict(dict)
        for place, (_, before, ending) in enumerate(requests):
            require(
                len(ending) <= self.context,
                f"an answer of {len(ending):,} tokens is longer than the context of {self.context:,}: raise --context",
            )
            require(ending, "an answer has no tokens")
            tokens = [*(before or [self.eot_token_id]), *ending[:-1]]
            self.truncated += len(tokens) > self.context
            asked[tuple(tokens[-self.context :])][place] = tuple(ending)
        inputs = list(asked)
        groups = [[inputs[row] for row in rows] for rows in batches(list(map(len, inputs)), self.batch_tokens)]
        jobs = (partial(score, [Question(each, list(asked[each].values())) for each in group]) for group in groups)
        answers: dict[int, tuple[float, bool]] = {}
        for group, results in zip(groups, self.workers.map(jobs, self.label, len(groups)), strict=True):
            for given, scores in zip(group, results, strict=True):
                answers.update(zip(asked[given], scores, strict=True))
        return [answers[place] for place in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        windows = [
            (place, *make_disjoint_window(window))
            for place, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.loaded.tokenizer.encode(request.args[0]), self.eot_token_id, self.context, 1
            )
        ]
        totals = [0.0] * len(requests)
        for (place, *_), (chance, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[place] += chance
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        asked: dict[Writing, list[tuple[int, list[int]]]] = defaultdict(list)
        for place, request in enumerate(requests):
            prompt, writing = self.loaded.encode(request.args[0]), writing_of(request.args[1], self.context)
            room = self.context - writing.max_tokens
            self.truncated += len(prompt) > room
            asked[writing].append((place, prompt[-room:]))
        groups = [
            (writing, [prompts[row] for row in rows])
            for writing, prompts in asked.items()
            for rows in batches([len(prompt) + writing.max_tokens for _, prompt in prompts], self.batch_tokens)
        ]
        jobs = (
            partial(write, [prompt for _, prompt in group], writing, self.seed << 32 | number, self.loaded.tokenizer)
            for number, (writing, group) in enumerate(groups)
        )
        texts = [""] * len(requests)
        for (writing, group), written in zip(groups, self.workers.map(jobs, self.label, len(groups)), strict=True):
            for (place, prompt), tokens in zip(group, written, strict=True):
                # lm-eval's back end leaves special tokens out of an answer.
                ordinary = [token for token in tokens if token not in self.loaded.tokenizer.special_ids]
                texts[place] = "".join(self.loaded.pieces(prompt, ordinary))
                for each in writing.until:
                    texts[place] = texts[place].partition(each)[0]
        return texts
