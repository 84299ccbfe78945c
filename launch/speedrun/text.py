"""A speedrun's data: shards as they are, or as much text as its plan needs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...data.shards.listing import names_shards
from ...data.shards.manifest import read_manifest
from ...data.tokenize.documents import Selection, find_inputs
from ...data.tokenize.held_out import MOST_HELD_OUT_TOKENS
from ...data.tokenize.stream import Bookmark, DocumentStream
from ...errors import InputError
from ...extras import needed
from ...settings import require
from ..commands.tokenize import tokenize
from .plan import Plan

FINEWEB_EDU = "hf:HuggingFaceFW/fineweb-edu"
#: Its samples, by the most tokens that each is taken for.
SUBSETS = {9e9: "sample-10BT", 9e10: "sample-100BT", math.inf: "sample-350BT"}
SHARDS, HELD_OUT = "shards", 0.02
_TOKENIZE_OPTIONS = ("--include", "--text-field", "--skip-bad", "--subset")


@contextmanager
def _with_advice(data: Sequence[str]) -> Iterator[None]:
    """The readers' messages are written for `ncp tokenize`."""
    try:
        yield
    except InputError as error:
        if not data:
            raise InputError(f"{error}\nTo do without FineWeb-Edu, name text of your own with --data.") from None
        if not any(option in str(error) for option in _TOKENIZE_OPTIONS):
            raise
        raise InputError(f"{error}\nSuch options are those of `ncp tokenize`, whose shards --data takes.") from None


def is_shards(data: Sequence[str]) -> bool:
    kinds = set(map(names_shards, data))
    require(len(kinds) < 2, "--data takes text or shards, not both: tokenize the text with the shards' tokenizer")
    return kinds == {True}


def check_text(data: list[str], folder: Path) -> None:
    """Reads the first document. FineWeb-Edu is left alone, so that a dry run asks no host."""
    if not data:
        needed("datasets")
        return
    with _with_advice(data):
        stream = DocumentStream(find_inputs(data, Selection(), str(folder))[0], HELD_OUT, None)
        require(next(stream.read(Bookmark()), None), f"{', '.join(data)} holds no text")


def has_tokens(folder: Path) -> bool:
    return bool((manifest := read_manifest(str(folder / SHARDS))) and manifest.shards)


def shards_for(plan: Plan, folder: Path) -> list[str]:
    if plan.tokens_to_make is None:
        return plan.data
    out = str(folder / SHARDS)
    if not ((manifest := read_manifest(out)) and manifest.finished):
        subset = None if plan.data else next(name for most, name in SUBSETS.items() if plan.tokens_to_make <= most)
        with _with_advice(plan.data):
            tokenize(
                plan.data or [FINEWEB_EDU],
                out,
                train_vocab=plan.vocab_size,
                max_tokens=plan.tokens_to_make,
                subset=subset,
                held_out=HELD_OUT if HELD_OUT * plan.tokens_to_make <= MOST_HELD_OUT_TOKENS else None,
            )
    return [out]
