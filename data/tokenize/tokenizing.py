"""Text to shards. The bytes written depend on the inputs and settings, never on cores or interruptions."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ..shards.manifest import DRAFT_FILE, TOKENIZER_FILE, Manifest, read_manifest
from ..shards.parts import Part
from .documents import Input, Selection
from .encoding import encode_documents
from .stream import Bookmark, DocumentStream
from .tokenizer import Tokenizer
from .tokenizer_files import is_hub_name, load_tokenizer, with_eos
from .tokenizer_training import MAX_VOCAB, MIN_VOCAB, train_tokenizer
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
    part: Part | None = None,
) -> Manifest:
    """Write the folder, or finish it. Without `on_bad_record`, a bad record stops the run."""
    whole = stream = DocumentStream(inputs, settings.held_out, on_bad_record)
    try:
        if part is not None:
            stream, folder = DocumentStream(part.of(inputs), settings.held_out, on_bad_record), part.below(folder)
        with claim(folder):
            # A new tokenizer learns from all the inputs, so that every part gets the same one.
            manifest = _earlier_work(folder, stream, settings) or _begin(folder, whole, settings)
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
    if named and not is_hub_name(named) and load_tokenizer(named).difference(load_tokenizer(str(folder))):
        raise InputError(f"{named} has changed since {folder} was made with it: {advice}")
    check_whole(folder, manifest)
    bookmark = Bookmark(**manifest.bookmark)
    if not stream.leads_to(bookmark, manifest.finished):
        raise InputError(f"{folder} was made from other inputs, or they have changed since: {advice}")
    if manifest.finished and bookmark.records:  # It stopped at the cap, inside an input.
        stream.check_records(bookmark)
    return manifest


def _with_chosen_eos(tokenizer: Tokenizer, eos: str | None) -> Tokenizer:
    eos_id = tokenizer.eos_id if eos is None else tokenizer.backend.token_to_id(eos)
    if eos_id is None:
        missing = "does not say which token is its EOS" if eos is None else f"has no token {eos!r}"
        special = " ".join(tokenizer.added[each].content for each in sorted(tokenizer.special_ids)[:8]) or "none"
        raise InputError(f"the tokenizer {missing}; name the one that ends a document with --eos (special: {special})")
    chosen, text = with_eos(tokenizer, eos_id), tokenizer.backend.decode([eos_id], skip_special_tokens=False)
    if eos_id != chosen.unknown_id and eos_id in chosen.encode(f"{text} {text}"):
        raise InputError(f"text needs the token {text!r}, so it cannot end documents; name another with --eos")
    return chosen.for_pretraining()


def _begin(folder: Path, stream: DocumentStream, settings: Settings) -> Manifest:
    if settings.tokenizer is not None:
        tokenizer = load_tokenizer(settings.tokenizer)
    else:
        tokenizer = train_tokenizer(stream.sample(), settings.train_vocab or MIN_VOCAB)
    tokenizer = _with_chosen_eos(tokenizer, settings.eos)
    manifest = Manifest(
        dtype="uint16" if tokenizer.size <= 1 << 16 else "uint32",
        vocab_size=tokenizer.size,
        eos_id=tokenizer.stop_ids[0],
        tokenizer_digest=tokenizer.vocabulary_digest(),
        settings=settings.options(),
        shards={},
    )
    # The manifest comes first: it marks the folder as ours, whatever happens next.
    manifest.save(folder)
    tokenizer.save(folder)
    return manifest


def _write(
    folder: Path,
    manifest: Manifest,
    stream: DocumentStream,
    settings: Settings,
    on_progress: Callable[[Manifest, Bookmark], None],
) -> None:
    tokenizer = load_tokenizer(str(folder / TOKENIZER_FILE))
    bookmark, unknown_id = Bookmark(**manifest.bookmark), tokenizer.unknown_id
    room = (settings.max_tokens or 1 << 62) - sum(manifest.shards.values())
    committed = time.monotonic()
    batches = encode_documents(tokenizer, manifest.dtype, stream.read(bookmark))
    with closing(ShardWriter(folder, manifest, settings.shard_tokens)) as writer, closing(batches):
        for batch in batches:
            for document, ids in batch:
                kept = ids if len(ids) <= room else np.append(ids[: room - 1], ids[-1:])
                writer.append(kept, document.held_out)
                if unknown_id is not None:
                    manifest.unknown_tokens += int(np.count_nonzero(kept[:-1] == unknown_id))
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
