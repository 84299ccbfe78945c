"""Reads and edits metrics.jsonl, which can hold millions of rows, without loading it whole.

The rows are in the order of their steps. A crash can leave a last line without its end, and lines with unwritten
blocks of zero bytes. Readers skip both.
"""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import sync, writing

Row = dict[str, Any]
BLOCK_BYTES = 1 << 16
_STEP = re.compile(rb'"step": *(\d+)')


def _is_complete(line: bytes) -> bool:
    return line.endswith(b"\n") and not line.isspace() and 0 not in line


def _encode(row: Row) -> bytes:
    """Return a row's line. A value that is not finite becomes null, since strict JSON readers refuse NaN."""
    return (
        json.dumps(
            {key: value if value is None or math.isfinite(value) else None for key, value in row.items()}
        ).encode()
        + b"\n"
    )


def parse(path: Path, line: bytes) -> Row:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} has a line that is not JSON: {error}") from None


def lines(path: Path) -> Iterator[bytes]:
    """Yield the complete lines, from the first to the last."""
    if path.exists():
        with path.open("rb", buffering=1 << 20) as file:
            yield from filter(_is_complete, file)


def lines_backwards(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the content of each complete line, from the last to the first."""
    if not path.exists():
        return
    with path.open("rb") as file:
        position, remainder = file.seek(0, os.SEEK_END), b""
        while position:
            size = min(position, max(BLOCK_BYTES, len(remainder)))
            position = file.seek(position - size)
            block = file.read(size) + remainder
            end, block_lines = position + len(block), block.splitlines(keepends=True)
            remainder = block_lines.pop(0) if position and block_lines else b""  # It may begin in the previous block.
            for line in reversed(block_lines):
                end -= len(line)
                if _is_complete(line):
                    yield end, line


def _last_line_up_to(path: Path, step: int) -> tuple[int, bytes]:
    """Return the offset and the content of the last line whose step is at most `step`, or an empty line at offset 0."""
    for offset, line in lines_backwards(path):
        match = _STEP.search(line)  # This is much quicker than parsing each of the later rows.
        if match is None:
            raise InputError(f"{path} has a line that is not JSON with a step, at byte {offset}")
        if int(match[1]) <= step:
            return offset, line
    return 0, b""


def append(path: Path, row: Row) -> None:
    with writing(path), path.open("ab") as file:
        file.write(_encode(row))


def truncate_after(path: Path, step: int) -> None:
    """Drop the rows of later steps, and whatever a crash left after them."""
    offset, line = _last_line_up_to(path, step)
    with writing(path):
        path.touch()
        os.truncate(path, offset + len(line))
        sync(path)


def add_to_row(path: Path, bare: Row, values: dict[str, float]) -> Row:
    """Add values to the row of `bare`'s step, or insert `bare` with them. Return the row.

    A value that the row already has is kept, unless it is null.
    """
    offset, line = _last_line_up_to(path, bare["step"])
    row = parse(path, line) if line else {}
    if row.get("step") != bare["step"]:
        offset, line, row = offset + len(line), b"", bare
    row = row | {key: value for key, value in values.items() if row.get(key) is None}
    with writing(path):
        path.touch()
        is_last = offset + len(line) == path.stat().st_size
        (_replace_last_line if is_last else _replace_inner_line)(path, offset, line, _encode(row))
    return row


def _replace_last_line(path: Path, offset: int, old: bytes, new: bytes) -> None:
    """Overwrite the line with one system call, so that a process that is killed leaves the old row or the new one."""
    with path.open("r+b", buffering=0) as file:
        written = b""
        try:
            if os.pwrite(file.fileno(), new, offset) < len(new):
                raise OSError("only a part of a row was written, so the disk may be full")
            written = new
        finally:
            if not written:
                os.pwrite(file.fileno(), old, offset)
            file.truncate(offset + len(written or old))
    sync(path)


def _replace_inner_line(path: Path, offset: int, old: bytes, new: bytes) -> None:
    """Edit a copy and rename it, since the later rows move."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        shutil.copyfile(path, partial)
        with path.open("rb") as source, partial.open("r+b") as target:
            source.seek(offset + len(old))
            target.seek(offset)
            target.write(new)
            shutil.copyfileobj(source, target)
            target.truncate()
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)
