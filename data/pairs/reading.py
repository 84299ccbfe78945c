"""Prompt and response pairs, from rows of files and data sets to ids."""

import hashlib
import re
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ..config import PairsConfig
from ..tokenize.documents import Input, Record, Selection, checked, find_inputs
from ..tokenize.tokenizer import Tokenizer, new_backend, shared_length
from .template import Template

#: Every rank holds all the pairs, at four bytes a token.
MOST_TOKENS = 1 << 28
BATCH_CHARACTERS = 1 << 20
#: Version 1 encoded a prompt and its response apart, and its templates as text. Runs that began with it keep it.
ENCODING_VERSION = 2


class Pair(NamedTuple):
    #: The ids of the prompt and the response, then EOS unless the response was cut.
    ids: np.ndarray
    #: A token that spans the two counts as the response's.
    prompt_length: int
    #: The same for pairs of the same prompt.
    prompt_key: bytes = b""


class Notes:
    """Counts the rows that were cut or left out, and names the first of each kind."""

    def __init__(self) -> None:
        self.counts, self._firsts = Counter[str](), dict[str, str]()

    def add(self, note: str, place: str) -> None:
        self.counts[note] += 1
        self._firsts.setdefault(note, f" (the first is {place})")

    def lines(self) -> list[str]:
        return [f"{count:,} {note}{self._firsts.get(note, '')}" for note, count in (+self.counts).items()]


def inputs_of(config: PairsConfig) -> list[Input]:
    """Data sets are in the Hugging Face cache after this."""
    selection = Selection(None, subset=config.subset, split=config.split, revision=config.revision)
    return find_inputs(config.paths, selection, out="")[0]


class MarkupEncoder:
    """Encodes text whose special tokens are those that `mark` has seen, and not those that a row's fields spell.

    Each becomes a stand-in that no text holds, which the library matches just as it would the token itself.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = new_backend(tokenizer.definition, special_as_text=True)
        self._special = {token.content: token for token in tokenizer.added.values() if token.special}
        self._stand_ins: dict[str, str] = {}
        #: The id of each special token that was marked, by its stand-in's.
        self.marked: dict[int | None, int] = {}

    def mark(self, text: str) -> str:
        longest_first = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        return re.sub(longest_first, lambda match: self._stand_in(match[0]), text) if self._special else text

    def _stand_in(self, content: str) -> str:
        from tokenizers import AddedToken

        if content not in self._stand_ins:
            self._stand_ins[content] = name = f"<{uuid.uuid4().hex}>"
            flags = {key: getattr(self._special[content], key) for key in ("lstrip", "rstrip", "normalized")}
            self._backend.add_tokens([AddedToken(name, **flags)])
            self.marked[self._backend.token_to_id(name)] = self._backend.token_to_id(content) or 0
        return self._stand_ins[content]

    def encode(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [[self.marked.get(each, each) for each in encoding.ids] for encoding in encodings]


class _Row(NamedTuple):
    place: str
    prompt: str
    response: str


class PairReader:
    def __init__(self, tokenizer: Tokenizer, seq_len: int, version: int) -> None:
        self.tokenizer, self.seq_len, self.version = tokenizer, seq_len, version
        self.encoder, self.tokens = MarkupEncoder(tokenizer), 0

    def read(self, config: PairsConfig, key: str, notes: Notes) -> list[Pair]:
        pairs = []
        for place, pair in self._encoded(self._rows(config, key, notes)):
            if pair.prompt_length >= self.seq_len:
                notes.add("left out, as the prompt fills data.seq_len", place)
                continue
            if len(pair.ids) > self.seq_len:
                notes.add("cut at data.seq_len", place)
            pairs.append(pair._replace(ids=pair.ids[: self.seq_len].copy()))
            self.tokens += len(pairs[-1].ids)
            if self.tokens > MOST_TOKENS:
                raise InputError(f"data.pairs has over {MOST_TOKENS:,} tokens, the limit; use fewer, or shards")
        if not pairs:
            causes = "; ".join(notes.lines())
            raise InputError(f"{key} ({', '.join(config.paths)}) gives no pairs: {causes}")
        return pairs

    def _rows(self, config: PairsConfig, key: str, notes: Notes) -> Iterator[_Row]:
        mark = self.encoder.mark if self.version > 1 else str
        prompt, response = (Template(getattr(config, name), f"{key}.{name}", mark) for name in ("prompt", "response"))
        for record in (record for source in inputs_of(config) for record in _records(source, notes)):
            place = record.place
            if record.row is None:
                raise InputError(f"{place}: {record.fault}")
            asked, answered = prompt.values(record.row, place), response.values(record.row, place)
            if set(asked) == {None} and self.version > 1:
                raise InputError(f"{place}: the prompt is null ({', '.join(prompt.fields)})")
            row = _Row(place, prompt.fill(asked), response.fill(answered))
            if fault := checked(place, row.prompt + row.response).fault:
                raise InputError(f"{place}: {fault}")
            if not any(value and value.strip() for value in answered):
                notes.add("left out, as the response is empty", place)
                continue
            if None in asked + answered:
                notes.add("with a null field, which is read as empty", place)
            yield row

    def _encoded(self, rows: Iterator[_Row]) -> Iterator[tuple[str, Pair]]:
        while batch := _some(rows):
            prompts = self.encoder.encode([row.prompt for row in batch])
            if self.version > 1:
                wholes = self.encoder.encode([row.prompt + row.response for row in batch])
            else:
                wholes = list(map(list.__add__, prompts, self.encoder.encode([row.response for row in batch])))
            yield from zip((row.place for row in batch), map(self._pair, prompts, wholes), strict=True)

    def _pair(self, prompt: list[int], whole: list[int]) -> Pair:
        tokenizer, given = self.tokenizer, shared_length(prompt, whole[:-1])
        start = list(tokenizer.start_ids) if given else tokenizer.empty_prompt
        end = () if whole and whole[-1] in tokenizer.stop_ids else tokenizer.stop_ids[:1]
        key = hashlib.blake2b(np.array(prompt or start, "<u4").tobytes(), digest_size=16).digest()
        return Pair(np.array([*start, *whole, *end], "<u4"), len(start) + given, key)


def _records(source: Input, notes: Notes) -> Iterator[Record]:
    record = None
    for record in source.records():
        yield record
    if record is None:
        notes.add("file(s) without rows", source.name)


def _some(rows: Iterator[_Row]) -> list[_Row]:
    batch, room = [], BATCH_CHARACTERS
    while room > 0 and (row := next(rows, None)):
        batch.append(row)
        room -= len(row.prompt) + len(row.response)
    return batch
