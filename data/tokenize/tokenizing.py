"""Text to shards. The bytes written depend on the inputs and settings, never on cores or interruptions."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...redaction import redact_settings
from ...settings import require
from ..shards.manifest import DRAFT_FILE, TOKENIZER_FILE, Manifest, read_manifest
from ..shards.parts import SAME_COMMAND, Part, inputs_digest, part_difference
from .documents import Input, Selection
from .encoding import encode_documents
from .held_out import default_share, share_beside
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
    #: None chooses the share by the size of the inputs.
    held_out: float | None = None
    max_tokens: int | None = None
    shard_tokens: int = 1 << 28
    selection: Selection = field(default_factory=Selection)
    #: None begins documents as the model or the shards do whose folder the tokenizer is in.
    bos: bool | None = None

    def __post_init__(self) -> None:
        if (self.tokenizer is None) == (self.train_vocab is None):
            raise InputError("give either --tokenizer NAME_OR_FILE or --train-vocab N")
        if self.train_vocab is not None and not MIN_VOCAB <= self.train_vocab <= MAX_VOCAB:
            raise InputError(f"--train-vocab must be from {MIN_VOCAB} (the bytes and EOS) to {MAX_VOCAB:,}")
        if self.held_out is not None and not 0 <= self.held_out < 1:
            raise InputError(f"--held-out is a share of the documents, from 0 to below 1, not {self.held_out}")
        if self.shard_tokens < 1 or (self.max_tokens is not None and self.max_tokens < 1):
            raise InputError("--max-tokens and --shard-tokens must be at least 1")

    def options(self) -> dict[str, Any]:
        options = asdict(self)
        return redact_settings(options.pop("selection") | options)


def tokenize_to_shards(
    inputs: list[Input],
    folder: Path,
    settings: Settings,
    on_bad_record: Callable[[str], None] | None = None,
    on_progress: Callable[[Manifest, Bookmark], None] = lambda manifest, bookmark: None,
    part: Part | None = None,
) -> Manifest:
    """Write the folder, or finish it. Without `on_bad_record`, a bad record stops the run."""
    corpus, own_inputs = folder, part.of(inputs) if part else inputs
    try:
        folder = part.below(corpus) if part else corpus
        with claim(folder):
            parts = part.begun(corpus) if part else {}
            share = _held_out_share(inputs, settings, part, [*parts.values(), read_manifest(str(folder))])
            settings, stream = replace(settings, held_out=share), DocumentStream(own_inputs, share, on_bad_record)
            earlier = _earlier_work(folder, stream, settings)
            if earlier:
                manifest = earlier
            else:
                # A new tokenizer learns from all the inputs, so that every part gets the same one.
                tokenizer = _chosen_tokenizer(DocumentStream(inputs, share, on_bad_record), settings)
                manifest = _new_manifest(tokenizer, settings)
            if part and not manifest.finished:
                _check_other_parts(corpus, parts, inputs, manifest)
            if not earlier:
                manifest.inputs_digest = inputs_digest([each.name for each in inputs]) if part else None
                # The manifest comes first: it marks the folder as ours, whatever happens next.
                manifest.save(folder)
                tokenizer.save(folder)
            if not manifest.finished:
                _write(folder, manifest, stream, settings, on_progress)
            return manifest
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}") from None


def _held_out_share(inputs: list[Input], settings: Settings, part: Part | None, begun: list[Manifest | None]) -> float:
    """Return the share that was asked for, or else the one that the corpus was begun with, or else the default."""
    if settings.held_out is not None:
        return settings.held_out
    for manifest in begun:
        if manifest and manifest.shards:
            return manifest.settings["held_out"]
    max_tokens = settings.max_tokens and settings.max_tokens * (part.parts if part else 1)
    return min(default_share(inputs, max_tokens), share_beside(settings.tokenizer))


def _check_other_parts(corpus: Path, parts: dict[Part, Manifest], inputs: list[Input], manifest: Manifest) -> None:
    ours = replace(manifest, inputs_digest=inputs_digest([each.name for each in inputs]))
    for part, theirs in parts.items():
        difference = part_difference(ours, theirs)
        # A part of version 2 has no digest of the list, but its bookmark tells which files it has read.
        stream, bookmark = DocumentStream(part.of(inputs), 0, None), Bookmark(**theirs.bookmark)
        if not theirs.inputs_digest and not stream.leads_to(bookmark, theirs.finished):
            difference = "differ in their lists of files"
        require(not difference, f"this job and {corpus / part.folder} {difference}: {SAME_COMMAND}")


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
        if (earlier := redact_settings(manifest.settings.get(name))) != value:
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
    return chosen


def _chosen_tokenizer(stream: DocumentStream, settings: Settings) -> Tokenizer:
    if settings.tokenizer is not None:
        tokenizer = load_tokenizer(settings.tokenizer)
    else:
        tokenizer = train_tokenizer(stream.sample(), settings.train_vocab or MIN_VOCAB)
    tokenizer = _with_chosen_eos(tokenizer, settings.eos)
    if settings.bos and not tokenizer.start_ids:
        require("bos_token" in tokenizer.roles, f"--bos needs a BOS, and {tokenizer.name} declares none")
        tokenizer = tokenizer.starting_with(tokenizer.empty_prompt)
    has_bos = tokenizer.is_in_use if settings.bos is None else settings.bos
    return tokenizer.for_pretraining(tokenizer.document_start if has_bos else ())


def _new_manifest(tokenizer: Tokenizer, settings: Settings) -> Manifest:
    return Manifest(
        dtype="uint16" if tokenizer.size <= 1 << 16 else "uint32",
        vocab_size=tokenizer.size,
        eos_id=tokenizer.stop_ids[0],
        tokenizer_digest=tokenizer.vocabulary_digest(),
        settings=settings.options(),
        shards={},
        start_ids=list(tokenizer.start_ids),
    )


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
    batches = encode_documents(tokenizer, manifest.dtype, stream.read(bookmark), manifest.start_ids)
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
