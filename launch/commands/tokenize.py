"""`ncp tokenize`: text to shards."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...errors import InputError
from ...redaction import safe_print

if TYPE_CHECKING:
    from ...data.shards.manifest import Manifest
    from ...data.tokenize.documents import Input
    from ...data.tokenize.records import Record
    from ...data.tokenize.stream import Bookmark

LOG_SECONDS = 30.0
BAD_RECORDS_SHOWN = 20


def tokenize(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Text, JSON Lines or Parquet: files, folders, globs, addresses, or hf:OWNER/NAME.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder, or one to finish.")],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME_OR_FILE", help="A Hub name, a tokenizer.json or its folder.")
    ] = None,
    train_vocab: Annotated[
        int | None, typer.Option(metavar="N", help="Train a byte-level BPE tokenizer of this many ids.")
    ] = None,
    text_field: Annotated[str, typer.Option(help="The field or column that holds the text.")] = "text",
    subset: Annotated[str | None, typer.Option(help="The data set's subset (configuration).")] = None,
    split: Annotated[str | None, typer.Option(help="The data set's split; train if unset.")] = None,
    revision: Annotated[str | None, typer.Option(help="The data set's branch, tag or commit.")] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="In folders, take only these names. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="In folders, leave out these names. Repeatable.")
    ] = None,
    max_tokens: Annotated[
        float | None, typer.Option(metavar="N", help="Stop at this many tokens in all, such as 10e9.")
    ] = None,
    held_out: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="The share of documents to hold out; if unset, 0.01, up to about 20M tokens."
        ),
    ] = None,
    shard_tokens: Annotated[int, typer.Option(metavar="N", help="Start a new shard after this many.")] = 1 << 28,
    eos: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="The token that ends a document; the tokenizer's if unset."),
    ] = None,
    bos: Annotated[
        bool | None,
        typer.Option(
            "--bos/--no-bos", help="Begin each document with the BOS; if unset, as the tokenizer's model does."
        ),
    ] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Name and pass over bad records.")] = False,
    part: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do only part I of N, counted from 0, as in a job array.")
    ] = None,
) -> None:
    """Turn text into token shards. After an interruption, the same command goes on where it stopped.

    Example: ncp tokenize notes/ web.jsonl.gz --out shards/mine --tokenizer allenai/dolma2-tokenizer
    """
    from ...data.config import absolute_path, is_remote
    from ...data.shards.parts import Part
    from ...data.tokenize.documents import Selection, find_inputs
    from ...data.tokenize.tokenizing import Settings, tokenize_to_shards

    folder = absolute_path(out)
    if is_remote(folder):
        raise InputError(f"--out must be a local folder; copy it to {out} afterwards")
    if max_tokens is not None and not math.isfinite(max_tokens):
        raise InputError(f"--max-tokens must be a number, not {max_tokens}")
    selection = Selection(text_field, include or [], exclude or [], subset, split, revision)
    cap = None if max_tokens is None else int(max_tokens)
    own = Part.parse(part) if part else None
    cap = own.share(cap) if own and cap and cap > 0 else cap
    settings = Settings(tokenizer, train_vocab, eos, held_out, cap, shard_tokens, selection, bos)
    found, skipped = find_inputs(inputs, selection, folder)
    if skipped:
        kinds = ", ".join(f"{count:,} {ending}" for ending, count in skipped.most_common(5))
        _say(f"passing over {skipped.total():,} files of other kinds ({kinds}); --include takes them")

    empty: set[str] = set()

    def records_or_notice(source: "Input") -> Iterator["Record"]:
        records = source.records()
        if first := next(records, None):
            yield first
            yield from records
        elif source.name not in empty:  # Training a tokenizer reads it once more.
            empty.add(source.name)
            _say(f"{source.name} is empty")

    found = [replace(each, records=partial(records_or_notice, each)) for each in found]
    shown = 0

    def name_bad_record(message: str) -> None:
        nonlocal shown
        if (shown := shown + 1) <= BAD_RECORDS_SHOWN:
            _say(f"skipped {message}")

    count, on_bad_record = len(own.of(found) if own else found), name_bad_record if skip_bad else None
    with _progress(count, cap, "training the tokenizer" if train_vocab else "starting") as report:
        manifest = tokenize_to_shards(found, Path(folder), settings, on_bad_record, report, own)
    bad = manifest.bookmark["bad_records"]
    safe_print(
        f"{Path(out, own.folder) if own else out}: {manifest.tokens(held_out=False):,} training and "
        f"{manifest.tokens(held_out=True):,} held-out tokens from {manifest.documents:,} documents, "
        f"{manifest.vocab_size:,} ids as {manifest.dtype}" + (f"; skipped {bad:,} bad records" if bad else "")
    )
    if unknown := manifest.unknown_tokens:
        print(f"{unknown:,} tokens are the tokenizer's unknown token: it cannot write all of this text.")


def _say(message: str) -> None:
    safe_print(message, file=sys.stderr, flush=True)


@contextmanager
def _progress(inputs: int, cap: int | None, opening: str) -> Iterator[Callable[["Manifest", "Bookmark"], None]]:
    """A bar on a terminal, and a plain line now and then in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    from ...data.dataset import short_count

    console = Console(stderr=True)
    columns = (BarColumn(20), TextColumn("{task.description}"), TimeRemainingColumn())
    first: tuple[float, int] | None = None
    logged = time.monotonic()

    def report(manifest: "Manifest", bookmark: "Bookmark") -> None:
        nonlocal first, logged
        now, tokens = time.monotonic(), sum(manifest.shards.values())
        first = first or (now, tokens)
        rate = (tokens - first[1]) / max(now - first[0], 1e-3)
        line = f"{short_count(tokens)} tokens, {short_count(int(rate))}/s"
        line += f", input {bookmark.inputs + 1:,} of {inputs:,}"
        done = max(bookmark.inputs / inputs, tokens / cap if cap else 0)
        bar.update(task, description=line, completed=done, total=1 if done else None)
        if not console.is_terminal and now - logged >= LOG_SECONDS:
            logged = now
            _say(line)

    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(opening, total=None)
        yield report
