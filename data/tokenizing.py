"""Text to shards. The bytes written depend on the inputs and settings, never on cores or interruptions."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from .documents import Input, Selection
from .encoding import encode_documents
from .manifest import DRAFT_FILE, TOKENIZER_FILE, Manifest, read_manifest
from .stream import Bookmark, DocumentStream
from .tokenizer import (
    EOS_NAMES,
    MAX_VOCAB,
    MIN_VOCAB,
    find_eos_id,
    id_count,
    is_hub_name,
    load_tokenizer,
    save_tokenizer,
    train_tokenizer,
    vocabulary_digest,
)
from .writer import CLAIM_FILES, ShardWriter, check_whole, claim

#: The most work that a kill loses.
COMMIT_SECONDS = 5.0


@dataclass(frozen=True)
class Settings:
    """The options of `ncp tokenize` that decide what is written."""

    tokenizer: str | None = None
    train_vocab: int | None = None
    eos: str | None = None
    held_out: float = 0.01
    max_tokens: int | None = None
    shard_tokens: int = 1 << 28
    selection: Selection = field(default_factory=Selection)

    def __post_init__(self) -> None:
        if (self.tokenizer is None) == (self.train_vocab is None):
            raise InputError("give either --tokenizer NAME_OR_FILE or --train-vocab N")
        if self.train_vocab is not None and not MIN_VOCAB <= self.train_vocab <= MAX_VOCAB:
            raise InputError(f"--train-vocab must be from {MIN_VOCAB} (the bytes and EOS) to {MAX_VOCAB:,}")
        if not 0 <= self.held_out < 1:
            raise InputError(f"--held-out is a share of the documents, from 0 to below 1, not {self.held_out}")
        if self.shard_tokens < 1 or (self.max_tokens is not None and self.max_tokens < 1):
            raise InputError("--max-tokens and --shard-tokens must be at least 1")

    def options(self) -> dict[str, Any]:
        options = asdict(self)
        return options.pop("selection") | options


def tokenize_to_shards(
    inputs: list[Input],
    folder: Path,
    settings: Settings,
    on_bad_record: Callable[[str], None] | None = None,
    on_progress: Callable[[Manifest, Bookmark], None] = lambda manifest, bookmark: None,
) -> Manifest:
    """Write the folder, or finish it. Without `on_bad_record`, a bad record stops the run."""
    stream = DocumentStream(inputs, settings.held_out, on_bad_record)
    try:
        with claim(folder):
            manifest = _earlier_work(folder, stream, settings) or _begin(folder, stream, settings)
            if not manifest.finished:
                _write(folder, manifest, stream, settings, on_progress)
            return manifest
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}") from None


def _earlier_work(folder: Path, stream: DocumentStream, settings: Settings) -> Manifest | None:
    manifest = read_manifest(str(folder))
    if manifest is None:
        if set(os.listdir(folder)) - {DRAFT_FILE, *CLAIM_FILES}:
            raise InputError(f"{folder} already holds other files; choose a new or empty folder for --out")
        return None
    if not manifest.shards:  # Nothing was kept, so nothing binds this run to that one's settings.
        return None
    advice = "choose another --out, or remove the folder"
    for name, value in settings.options().items():
        if (earlier := manifest.settings.get(name)) != value:
            raise InputError(f"{folder} was made with --{name.replace('_', '-')} {earlier}, not {value}: {advice}")
    named = settings.tokenizer
    if named and not is_hub_name(named) and vocabulary_digest(load_tokenizer(named)) != manifest.tokenizer_digest:
        raise InputError(f"{named} has changed since {folder} was made with it: {advice}")
    check_whole(folder, manifest)
    bookmark = Bookmark(**manifest.bookmark)
    if not stream.leads_to(bookmark, manifest.finished):
        raise InputError(f"{folder} was made from other inputs, or they have changed since: {advice}")
    if manifest.finished and bookmark.records:  # It stopped at the cap, inside an input.
        stream.check_records(bookmark)
    return manifest


def _begin(folder: Path, stream: DocumentStream, settings: Settings) -> Manifest:
    if settings.tokenizer is not None:
        tokenizer = load_tokenizer(settings.tokenizer)
        eos_id = find_eos_id(settings.tokenizer, tokenizer)
    else:
        tokenizer = train_tokenizer(stream.sample(), settings.train_vocab or MIN_VOCAB)
        eos_id = tokenizer.token_to_id(EOS_NAMES[0])
    if settings.eos is not None:
        eos_id = tokenizer.token_to_id(settings.eos)
    if eos_id is None:
        missing = f"no token {settings.eos!r}" if settings.eos is not None else "no usual end-of-text token"
        raise InputError(f"the tokenizer has {missing}; name the one that ends a document with --eos")
    vocab_size = id_count(tokenizer)
    manifest = Manifest(
        dtype="uint16" if vocab_size <= 1 << 16 else "uint32",
        vocab_size=vocab_size,
        eos_id=eos_id,
        tokenizer_digest=vocabulary_digest(tokenizer),
        settings=settings.options(),
        shards={},
    )
    # The manifest comes first: it marks the folder as ours, whatever happens next.
    manifest.save(folder)
    save_tokenizer(tokenizer, eos_id, folder)
    return manifest


def _write(
    folder: Path,
    manifest: Manifest,
    stream: DocumentStream,
    settings: Settings,
    on_progress: Callable[[Manifest, Bookmark], None],
) -> None:
    tokenizer = load_tokenizer(str(folder / TOKENIZER_FILE))
    bookmark = Bookmark(**manifest.bookmark)
    room = (settings.max_tokens or 1 << 62) - sum(manifest.shards.values())
    committed = time.monotonic()
    batches = encode_documents(tokenizer, manifest.eos_id, manifest.dtype, stream.read(bookmark))
    with closing(ShardWriter(folder, manifest, settings.shard_tokens)) as writer, closing(batches):
        for batch in batches:
            for document, ids in batch:
                kept = ids if len(ids) <= room else np.append(ids[: room - 1], ids[-1:])
                writer.append(kept, document.held_out)
                bookmark, room = document.bookmark, room - len(kept)
                if not room:
                    break
            if not room:
                break
            if time.monotonic() - committed >= COMMIT_SECONDS:
                writer.commit(bookmark, finished=False)
                committed = time.monotonic()
            on_progress(manifest, bookmark)
        if not manifest.documents:
            raise InputError("the inputs hold no text")
        writer.commit(stream.end if room and stream.end else bookmark, finished=True)
