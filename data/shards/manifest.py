"""What `ncp tokenize` records beside its shards, so that training needs no further settings."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...files import write_whole
from ..remote.storage import MissingFile, read_all

FORMAT = "ncp-shards"
VERSION = 3
MANIFEST_FILE = "manifest.json"
DRAFT_FILE = f".{MANIFEST_FILE}.partial"
TOKENIZER_FILE = "tokenizer.json"
HELD_OUT_FOLDER = "held-out"


@dataclass
class Manifest:
    dtype: str
    vocab_size: int
    eos_id: int
    tokenizer_digest: str
    #: The options that decide the bytes of the shards.
    settings: dict[str, Any]
    #: Tokens in each file, by its path below the folder.
    shards: dict[str, int]
    documents: int = 0
    #: How far the inputs have been read: the fields of a `Bookmark`.
    bookmark: dict[str, Any] = field(default_factory=dict)
    finished: bool = False
    #: Tokens that stand for text which the vocabulary lacks. Version 1 did not count them.
    unknown_tokens: int = 0
    #: The ids before each document, such as a BOS. Versions 1 and 2 had none.
    start_ids: list[int] = field(default_factory=list)
    #: For a part, a digest of the list of files that all the parts divide among them. Versions 1 and 2 had none.
    inputs_digest: str | None = None

    def __post_init__(self) -> None:
        counts = [self.vocab_size, self.eos_id, *self.start_ids, *self.shards.values()]
        if self.dtype not in ("uint16", "uint32") or not all(isinstance(count, int) for count in counts):
            raise ValueError("its dtype or one of its counts is not valid")

    def tokens(self, held_out: bool) -> int:
        return sum(tokens for name, tokens in self.shards.items() if is_held_out(name) == held_out)

    def save(self, folder: Path) -> None:
        """Replace the manifest in one step, so that a kill leaves the old one or the new."""
        fields = {"format": FORMAT, "version": VERSION, **asdict(self), "shards": dict(sorted(self.shards.items()))}
        write_whole(folder / MANIFEST_FILE, json.dumps(fields, indent=2))


def is_held_out(name: str) -> bool:
    return name.startswith(f"{HELD_OUT_FOLDER}/")


def read_manifest(folder: str) -> Manifest | None:
    """The folder's manifest; None if it has none, or a file of that name from another program."""
    path = f"{folder}/{MANIFEST_FILE}"
    try:
        content = read_all(path)
    except MissingFile:
        return None
    if content and FORMAT.encode() not in content:
        return None
    try:
        fields = json.loads(content)
        del fields["format"]
        if (version := fields.pop("version")) > VERSION:
            raise InputError(f"{path} has format version {version}, newer than {VERSION}: upgrade ncp-pretrain")
        return Manifest(**fields)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def digest(value: Any) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
