"""The share of documents that `ncp tokenize` holds out by default."""

import json
import posixpath
from collections.abc import Iterable
from contextlib import suppress

from ...errors import InputError
from ..config import is_remote
from ..consumed import Consumed
from ..remote.storage import read_all, read_range
from ..shards.manifest import MANIFEST_FILE, read_manifest
from .documents import Input
from .tokenizer_files import is_hub_name, tokenizer_path

DEFAULT_SHARE = 0.01
#: This fills the default 256 held-out windows at 65,536 tokens each.
MOST_HELD_OUT_TOKENS = 20_000_000
#: Rough figures for English text. An error here changes the size of the held-out set and nothing else.
BYTES_PER_TOKEN, COMPRESSED_BYTES_PER_TOKEN = 4, 2
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip", ".parquet")
#: Each remote file's size takes a request, so only so many are asked for.
_REMOTE_SAMPLE = 16


def default_share(inputs: list[Input], max_tokens: int | None) -> float:
    """Return 1%, or less if that would come to over `MOST_HELD_OUT_TOKENS`.

    The share is fixed before any text is read, so that it is drawn evenly from all the inputs, and copies of a
    document fall on the same side.
    """
    if max_tokens and max_tokens * DEFAULT_SHARE <= MOST_HELD_OUT_TOKENS:
        return DEFAULT_SHARE
    tokens = min(filter(None, [max_tokens, _estimated_tokens(inputs)]), default=1)
    return min(DEFAULT_SHARE, float(f"{MOST_HELD_OUT_TOKENS / tokens:.1g}"))


def reduced_share(shares: Iterable[float]) -> float | None:
    """Return the smallest of these shares that is below the usual one, as that of a large corpus is."""
    return min((share for share in shares if 0 < share < DEFAULT_SHARE), default=None)


def share_beside(tokenizer: str | None) -> float:
    """Return the most to hold out by default, given the shards, checkpoint or export that a tokenizer comes from.

    The text may be a part of their corpus, and a larger share would then hold out documents that were trained on.
    """
    if tokenizer is None or is_hub_name(tokenizer):
        return DEFAULT_SHARE
    folder, shares = posixpath.dirname(tokenizer_path(tokenizer)), []
    with suppress(InputError):
        if manifest := read_manifest(folder):
            shares.append(manifest.settings.get("held_out", 0))
    for name in MANIFEST_FILE, "lineage.json":
        with suppress(InputError, ValueError, KeyError, TypeError):
            shares += Consumed.from_dict(json.loads(read_all(f"{folder}/{name}"))["consumed"]).splits.values()
    return reduced_share(shares) or DEFAULT_SHARE


def _estimated_tokens(inputs: list[Input]) -> float | None:
    """Estimate the tokens from the sizes of the files, or return None if those are not all known."""
    if not all(each.paths for each in inputs):
        return None
    paths = [path for each in inputs for path in each.paths]
    local, remote = ([path for path in paths if is_remote(path) == wanted] for wanted in (False, True))
    sample = remote[:: len(remote) // _REMOTE_SAMPLE + 1]
    return sum(map(_tokens_in, local)) + sum(map(_tokens_in, sample)) * len(remote) / max(len(sample), 1)


def _tokens_in(path: str) -> float:
    is_compressed = path.partition("?")[0].lower().endswith(_COMPRESSED)
    try:
        size = read_range(path, 0, 1)[1]
    except InputError:  # Reading it will tell what is wrong, if the run gets that far.
        return 0
    return size / (COMPRESSED_BYTES_PER_TOKEN if is_compressed else BYTES_PER_TOKEN)
