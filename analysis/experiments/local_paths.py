"""Shortens absolute local paths, which would tell the readers of a shared report about its author's machine."""

import re
from collections import Counter
from collections.abc import Iterable

_START = r"""(?<![^\s'"=(\[,:/])(?<!:/)"""
_FOLDERS = re.compile(_START + r"""/(?:[^\s/'",]+/)+""")


def without_folders(text: str) -> str:
    """Replace the folders of each absolute path in the text by an ellipsis. Addresses are kept."""
    return _FOLDERS.sub(".../", text)


class PathShortener:
    """Like `without_folders`, but the given paths may hold spaces, and keep enough of their ends to stay distinct."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        parts = {path: path.strip("/").split("/") for path in paths if path.startswith("/") and path.strip("/")}
        uses = Counter(tuple(names[start:]) for names in parts.values() for start in range(len(names)))
        self._short: dict[str, str] = {}
        taken = Counter[str]()
        for path, names in parts.items():
            # The first two folders, as in /home/alice, are never shown. Paths that differ only there get a number.
            starts = (start for start in range(2, len(names)) if uses[tuple(names[start:])] == 1)
            taken[short := "/".join(["...", *names[max(starts, default=-1) :]])] += 1
            self._short[path] = short + f" ({taken[short]})" * (taken[short] > 1)
        known = "|".join(map(re.escape, sorted(parts, key=len, reverse=True)))
        self._known = re.compile(f"{_START}(?:{known})(?!/)") if known else None

    def __call__(self, text: str) -> str:
        return without_folders(self._known.sub(lambda match: self._short[match[0]], text) if self._known else text)
