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
from ..tokenize.documents import Input, Selection, find_inputs
from ..tokenize.records import Record, checked
from ..tokenize.tokenizer import Tokenizer, new_backend, shared_length, with_start
from .spelling import as_in_python, as_written
from .template import Template

#: Every rank holds all the pairs, at four bytes a token.
MOST_TOKENS = 1 << 28
BATCH_CHARACTERS = 1 << 20
#: Version 1 encoded a prompt and its response apart, and its templates as text. Version 2 spelled fields as Python
#: does, took special tokens in them for text, and could double a BOS. A run keeps the version that it began with.
ENCODING_VERSION = 3


class Pair(NamedTuple):
    #: The ids of the prompt and the response, then EOS unless the response was cut.
    ids: np.ndarray
    #: A token that spans the two counts as the response's.
    prompt_length: int
    #: A hash of the fields that the prompt is made from, which is the same under any template.
    prompt_key: bytes = b""
    #: A hash of the prompt's ids.
    token_key: bytes = b""


class Notes:
    """Counts the rows that were cut or left out, and names the first of each kind."""

    def __init__(self) -> None:
        self.counts, self._firsts = Counter[str](), dict[str, str]()

    def add(self, note: str, place: str) -> None:
        self.counts[note] += 1
        self._firsts.setdefault(note, f" (the first is {place})")

    def lines(self) -> list[str]:
        return [f"{count:,} {note}{self._firsts.get(note, '')}" for note, count in (+self.counts).items()]


def inputs_of(config: PairsConfig, notes: Notes, version: int = ENCODING_VERSION) -> list[Input]:
    """Find a source's files, and note those that an older run leaves out. Data sets are downloaded now."""
    selection = Selection(None, subset=config.subset, split=config.split, revision=config.revision)
    inputs, skipped = find_inputs(config.paths, selection, out="", library_types=version < 3)
    for ending in sorted(skipped.keys() & {".json", ".csv", ".tsv"}):
        notes.counts[f"{ending} file(s) left out, as a folder gives only JSON Lines and Parquet"] += skipped[ending]
    return inputs


class MarkupEncoder:
    """Encodes text whose special tokens are those that `mark` has seen, and not those that a row's fields spell.

    Each becomes a stand-in that no text holds, which the library matches just as it would the token itself.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = new_backend(tokenizer.definition, special_as_text=True)
        self._special = {token.content: token for token in tokenizer.added.values() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._stand_ins: dict[str, str] = {}
        #: The id of each special token that was marked, by its stand-in's.
        self.marked: dict[int | None, int] = {}

    def mark(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._stand_in(match[0]), text)

    def fields(self, values: list[str | None], reading: str | None, key: str, place: str) -> list[str | None]:
        """Apply a source's `special_tokens` to the values of a row's fields."""
        if reading is None and (found := self._pattern.search("\0".join(filter(None, values)))):
            raise InputError(
                f"{place}: a field holds the special token {found[0]}. Set {key}.special_tokens=tokens if such strings "
                f"are tokens, as in the output of a chat template, or {key}.special_tokens=text if they are text"
            )
        return [value and self.mark(value) for value in values] if reading == "tokens" else values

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
        encoded = [encoding.ids for encoding in encodings]
        for content, name in self._stand_ins.items():
            # A normalised token matches only where its normalised form occurs, such as after a space.
            index = self._backend.token_to_id(name) or 0
            pairs = zip(texts, encoded, strict=True) if self._special[content].normalized else ()
            if any(text.count(name) != ids.count(index) for text, ids in pairs):
                raise InputError(
                    f"the tokenizer normalises {content}, and does not read it as a token where data.pairs has it: "
                    "put a space before it, or leave it out. Every response gets an EOS in any case"
                )
        return [[self.marked.get(each, each) for each in ids] for ids in encoded]


class _Row(NamedTuple):
    place: str
    prompt: str
    response: str
    prompt_key: bytes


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
        spell = as_written if self.version > 2 else as_in_python
        prompt, response = (Template(getattr(config, name), f"{key}.{name}", mark) for name in ("prompt", "response"))
        for record in (
            record for source in inputs_of(config, notes, self.version) for record in _records(source, notes)
        ):
            place = record.place
            if record.row is None:
                raise InputError(f"{place}: {record.fault}")
            asked, answered = prompt.values(record.row, place, spell), response.values(record.row, place, spell)
            if set(asked) == {None} and self.version > 1:
                raise InputError(f"{place}: the prompt is null ({', '.join(prompt.fields)})")
            by_name = sorted(dict(zip(prompt.fields, asked, strict=True)).items())
            prompt_key = _hash("\0".join(value for _, value in by_name if value).encode(errors="surrogatepass"))
            reading = config.special_tokens or (None if self.version > 2 else "text")
            asked, answered = (self.encoder.fields(each, reading, key, place) for each in (asked, answered))
            row = _Row(place, prompt.fill(asked), response.fill(answered), prompt_key)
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
            yield from zip((row.place for row in batch), map(self._pair, batch, prompts, wholes), strict=True)

    def _pair(self, row: _Row, prompt: list[int], whole: list[int]) -> Pair:
        tokenizer, given = self.tokenizer, shared_length(prompt, whole[:-1])
        if self.version > 2:
            start = list(tokenizer.start_ids) if given else tokenizer.empty_prompt
            ids = with_start(start, whole)
            # A chat template may put a line break after the token that ends a turn.
            last = next((each for each in reversed(whole[given:]) if not tokenizer.is_space(each)), None)
        else:
            start = list(tokenizer.start_ids or (() if given else tokenizer.stop_ids[:1]))
            ids, last = start + whole, whole[-1] if whole else None
        end = () if last in tokenizer.stop_ids else tokenizer.stop_ids[:1]
        keys = row.prompt_key, _hash(np.array(prompt or start, "<u4").tobytes())
        return Pair(np.array([*ids, *end], "<u4"), max(len(ids) - len(whole) + given, len(start)), *keys)


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()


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
