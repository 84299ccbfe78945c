"""Documents to ids, on all cores, while the next ones are read and the last ones written."""

import os
from array import array
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ...errors import InputError
from .stream import Document
from .tokenizer import Tokenizer

BATCH_CHARACTERS_A_CORE = 1 << 18
#: A document takes as much memory as this many more characters would.
DOCUMENT_OVERHEAD = 64
#: With a second batch under way, cores need not wait for the longest document of the first.
BATCHES_AT_ONCE = 2

Encoded = list[tuple[Document, np.ndarray]]


def encode_documents(
    tokenizer: Tokenizer, dtype: str, documents: Iterator[Document], start_ids: Sequence[int] = ()
) -> Generator[Encoded, None, None]:
    """Yield batches of documents in their order, each with its ids: `start_ids`, those of its text, and EOS."""
    little_endian = np.dtype(dtype).newbyteorder("<")
    backend, eos_id = tokenizer.backend, tokenizer.stop_ids[0]

    def encode(batch: list[Document]) -> Encoded:
        encodings = backend.encode_batch_fast([each.text for each in batch], add_special_tokens=False)
        encoded = []
        for document, encoding in zip(batch, encodings, strict=True):
            ids = encoding.ids
            ids[:0] = start_ids
            ids.append(eos_id)
            # This runs on one core, whatever their number, and `array` reads a list faster than NumPy does.
            encoded.append((document, np.asarray(array("I", ids), little_endian)))
        return encoded

    pending: deque[Future[Encoded]] = deque()
    fault = None
    with ThreadPoolExecutor(BATCHES_AT_ONCE) as pool:
        try:
            for batch in _batches(documents):
                pending.append(pool.submit(encode, batch))
                if len(pending) > BATCHES_AT_ONCE:
                    yield pending.popleft().result()
        except InputError as error:  # It waits its turn: the cap on tokens may be reached before it.
            fault = error
        while pending:
            yield pending.popleft().result()
    if fault:
        raise fault


def _batches(documents: Iterator[Document]) -> Iterator[list[Document]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    batch: list[Document] = []
    size = 0
    try:
        for document in documents:
            batch.append(document)
            size += len(document.text) + DOCUMENT_OVERHEAD
            if size >= cores * BATCH_CHARACTERS_A_CORE:
                yield batch
                batch, size = [], 0
    except InputError:
        yield batch
        raise
    yield batch
