"""One corpus that several jobs tokenize, each into a folder of its own below the corpus's."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from ...settings import require
from ..remote.storage import is_web
from .manifest import MANIFEST_FILE, Manifest, digest, read_manifest

T = TypeVar("T")
_FOLDER = r"part-(\d+)-of-(\d+)"
SAME_COMMAND = "give every part the same files and options, or remove the parts and tokenize them again"


class Part(NamedTuple):
    number: int
    parts: int

    @classmethod
    def parse(cls, text: str) -> "Part":
        found = re.fullmatch(r"(\d{1,5})/(\d{1,5})", text)
        part = cls(*map(int, found.groups())) if found else cls(0, 0)
        require(part.number < part.parts, f"--part is I/N with I from 0 to N - 1, such as 0/8, not {text}")
        return part

    @property
    def folder(self) -> str:
        return f"part-{self.number:05d}-of-{self.parts:05d}"

    def of(self, inputs: list[T]) -> list[T]:
        require(self.parts <= len(inputs), f"--part deals out whole files, and there are only {len(inputs):,}")
        return inputs[self.number :: self.parts]

    def share(self, tokens: int) -> int:
        return max((tokens + self.number) // self.parts, 1)

    def below(self, corpus: Path) -> Path:
        """Anything else there would be read with the parts, and its text twice."""
        for name in os.listdir(corpus) if corpus.is_dir() else ():
            found = re.fullmatch(_FOLDER, name)
            require(
                name.startswith(".") or (found and int(found[2]) == self.parts),
                f"{corpus} holds {name}, which is not one of {self.parts} parts: choose another --out",
            )
        return corpus / self.folder

    def begun(self, corpus: Path) -> dict["Part", Manifest]:
        """Return the manifests of the corpus's parts that have written tokens, this one included."""
        parts = (Part(number, self.parts) for number in range(self.parts))
        manifests = {part: read_manifest(str(corpus / part.folder)) for part in parts}
        return {part: manifest for part, manifest in manifests.items() if manifest and manifest.shards}


def inputs_digest(names: list[str]) -> str:
    """Identify a list of files by their order and their names, wherever their common folder is mounted."""
    names = [name.partition("?")[0] if is_web(name) else name for name in names]  # Signatures differ between jobs.
    root = posixpath.dirname(posixpath.commonprefix(names))
    return digest([name.removeprefix(root) for name in names])


def part_difference(one: Manifest, other: Manifest) -> str | None:
    """Say why two folders cannot be parts of one corpus, or return None if they can."""
    if one.inputs_digest and other.inputs_digest and one.inputs_digest != other.inputs_digest:
        return "differ in their lists of files, so some files would be read twice and others never"
    if (one.tokenizer_digest, one.eos_id, one.start_ids) != (other.tokenizer_digest, other.eos_id, other.start_ids):
        return "differ in their tokenizer, EOS or BOS"
    # The options that choose the tokenizer may be spelt in several ways, and their result is compared above.
    for name in sorted(one.settings.keys() - {"tokenizer", "eos", "bos"}):
        ours, theirs = one.settings[name], other.settings.get(name)
        is_same_share = name == "max_tokens" and ours and theirs and abs(ours - theirs) <= 1
        if ours != theirs and not is_same_share:
            return f"differ in --{name.replace('_', '-')} ({ours} and {theirs})"
    return None


def refuse_unlike_parts(manifests: Mapping[str, Manifest]) -> None:
    """Check the parts among these folders when they are read, since jobs that start together cannot see each other."""
    firsts: dict[tuple[str, str], str] = {}
    for folder, manifest in manifests.items():
        # Parts of version 2 have no digest, and stay readable for the runs that began with them.
        if manifest.inputs_digest and (found := re.fullmatch(rf"(.*)/{_FOLDER}", folder)):
            first = firsts.setdefault((found[1], found[3]), folder)
            difference = part_difference(manifests[first], manifest)
            require(not difference, f"{first} and {folder} {difference}: {SAME_COMMAND}")


def refuse_missing_parts(folder: str, files: Iterable[str]) -> None:
    """Of each corpus in or below this folder. A part that is named by itself is taken by itself."""
    present: dict[tuple[str, int], set[int]] = defaultdict(set)
    for file in files:
        if found := re.fullmatch(rf"(.*)/{_FOLDER}/{re.escape(MANIFEST_FILE)}", file):
            present[found[1], int(found[3])].add(int(found[2]))
    for (corpus, parts), numbers in present.items():
        missing = sorted(set(range(parts)) - numbers)
        require(
            not missing or len(corpus) < len(folder.rstrip("/")),
            f"{corpus} lacks {len(missing):,} of its {parts:,} parts: "
            f"run `ncp tokenize` with --part {', '.join(f'{each}/{parts}' for each in missing[:8])}",
        )
