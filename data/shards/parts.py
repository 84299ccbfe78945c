"""One corpus that several jobs tokenize, each into a folder of its own below the corpus's."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from ...settings import require
from .manifest import MANIFEST_FILE

T = TypeVar("T")
_FOLDER = r"part-(\d+)-of-(\d+)"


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
