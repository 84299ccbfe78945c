"""All the inputs as one stream of documents, split into training and held-out, that can be taken up again."""

import hashlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from ...errors import InputError
from ..shards.manifest import digest
from .documents import Input
from .records import Record
from .thinning import thinned

#: How much text a new tokenizer learns from, and the least number of inputs that it is drawn from.
SAMPLE_CHARACTERS = 100_000_000
SAMPLE_INPUTS = 16


class Bookmark(NamedTuple):
    """A place in the stream, with what is needed to notice that the text before it has changed."""

    #: Inputs read to their end, and a digest of their stamps.
    inputs: int = 0
    inputs_digest: str = ""
    #: Records read of the next input, and a digest of their text. Its later records are free to be mended.
    records: int = 0
    records_digest: str = ""
    first_document: str = ""
    bad_records: int = 0


class Document(NamedTuple):
    text: str
    held_out: bool
    #: The place just after it.
    bookmark: Bookmark


class DocumentStream:
    """Without `on_bad_record`, a bad record is an error. `end` is set when the stream runs out."""

    def __init__(self, inputs: list[Input], held_out: float, on_bad_record: Callable[[str], None] | None) -> None:
        self._inputs = inputs
        self._held_out = held_out
        self._on_bad_record = on_bad_record
        self.end: Bookmark | None = None

    def leads_to(self, bookmark: Bookmark, is_end: bool) -> bool:
        """Whether these inputs are the ones that were read up to the bookmark."""
        stamps = ""
        for each in self._inputs[: bookmark.inputs]:
            stamps = digest([stamps, each.stamp()])
        if stamps != bookmark.inputs_digest:
            return False
        if is_end and not bookmark.records:
            return len(self._inputs) == bookmark.inputs
        return len(self._inputs) > bookmark.inputs

    def check_records(self, bookmark: Bookmark) -> None:
        _records_after(self._inputs[bookmark.inputs], bookmark.records, bookmark.records_digest)

    def read(self, start: Bookmark) -> Iterator[Document]:
        done, stamps, count, texts, first, bad = start
        for each in self._inputs[done:]:
            stamp = each.stamp()
            for record in _records_after(each, count, texts):
                text_hash = _hash(record.text)
                count, texts = count + 1, _hash(texts + text_hash)
                if record.fault:
                    self._report(f"{record.place}: {record.fault}")
                    bad += 1
                elif record.text and not record.text.isspace():
                    # The first document always trains, so that a corpus of one is not all held out.
                    first = first or text_hash
                    held_out = text_hash != first and self._is_held_out(text_hash)
                    yield Document(record.text, held_out, Bookmark(done, stamps, count, texts, first, bad))
            done, stamps, count, texts = done + 1, digest([stamps, stamp]), 0, ""
        self.end = Bookmark(done, stamps, count, texts, first, bad)

    def sample(self) -> Iterator[str]:
        """Training text of bounded size from across the inputs, for a tokenizer to learn from."""
        return thinned(self._first_texts())

    def _first_texts(self) -> Iterator[str]:
        room = SAMPLE_CHARACTERS
        order = sorted(range(len(self._inputs)), key=digest)
        for taken, index in enumerate(order):
            floor = room - room // min(SAMPLE_INPUTS, len(order) - taken)
            for number, record in enumerate(self._inputs[index].records()):
                if record.fault and not self._on_bad_record:
                    self._report(f"{record.place}: {record.fault}")
                if index == number == 0 or not self._is_held_out(_hash(record.text)):
                    yield record.text
                    room -= len(record.text)
                if room <= floor:
                    break
            if room < SAMPLE_CHARACTERS // 100:
                return

    def _is_held_out(self, text_hash: str) -> bool:
        """By the text alone, so that copies of a document fall on the same side in any corpus."""
        return int(text_hash, 16) < self._held_out * 2**64

    def _report(self, message: str) -> None:
        if self._on_bad_record is None:
            raise InputError(f"{message}\nMend it and run the command again, or pass over it with --skip-bad.")
        self._on_bad_record(message)


def _records_after(source: Input, count: int, expected: str) -> Iterator[Record]:
    records, seen = source.records(), ""
    for record in islice(records, count):
        seen = _hash(seen + _hash(record.text))
    if seen != expected:
        raise InputError(f"{source.name} has changed in the part already tokenized: choose another --out")
    return records


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
