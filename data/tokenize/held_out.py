"""The share of documents that `ncp tokenize` holds out by default."""

from ...errors import InputError
from ..config import is_remote
from ..remote.storage import read_range
from .documents import Input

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
