"""Reads the records of one file: text, JSON Lines, CSV, TSV or Parquet."""

import bz2
import csv
import gzip
import io
import json
import lzma
import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, tee
from typing import IO, Any, NamedTuple, TextIO

import numpy as np

from ...errors import InputError
from ...extras import needed
from ..remote.storage import is_web, open_stream, read_range
from .data_sets import ReadOptions

#: The tokenizer needs some 160 bytes of memory for each character of a document.
MAX_DOCUMENT_CHARACTERS = 1 << 24

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Unlike the zstandard package's reader, Arrow's notices a file that is cut short.
    ".zst": lambda file: needed("pyarrow").CompressedInputStream(file, "zstd"),
}
_DECOMPRESSORS[".zstd"] = _DECOMPRESSORS[".zst"]
JSON_LINES = {".jsonl", ".ndjson", ".json"}
DELIMITERS = {".csv": ",", ".tsv": "\t"}
#: Joins the path of a data set's zip archive and the name of a file in it.
_IN_ARCHIVE = ".zip::"
#: The name of a piece that `split` or the like cut from JSON Lines; not that of a copy or a checksum beside them.
_PIECE = re.compile(r"\.(jsonl|ndjson)[._-]?(part[._-]?)?([a-z]{2}|a[a-r][a-z]|aa[a-z]+|z[a-z]{3}|\d+(-of-\d+)?)$")
#: How many lines decide whether a file with another ending is JSON Lines.
_TELLING_LINES = 8
_PROSE = ".txt .text .md .markdown .rst .tex .html .htm"
_CODE = ".py .c .h .cc .cpp .hpp .cu .rs .go .java .js .ts .sh .rb .php .cs .kt .scala .swift .lua .jl .r .sql"
TEXT = set(f"{_PROSE} {_CODE}".split())


class JsonNumber(str):
    """A number in a row of JSON, as its file spells it."""


_ROW_DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber)


class Record(NamedTuple):
    """A document's text, or else what is wrong with it."""

    place: str
    text: str = ""
    fault: str | None = None
    #: All the fields, in place of the text, if the selection names none.
    row: dict[str, Any] | None = None


def file_endings(path: str) -> tuple[str, str, bool]:
    """The ending that gives the format, that of the compression if any, and whether it is a piece of JSON Lines."""
    name = (path.partition("?")[0] if is_web(path) else path).lower()
    stem, compression = posixpath.splitext(name)
    if compression not in _DECOMPRESSORS:
        stem, compression = name, ""
    return posixpath.splitext(stem)[1], compression, bool(_PIECE.search(stem))


def file_records(path: str, text_field: str | None, options: ReadOptions | None = None) -> Iterator[Record]:
    """Read a file in the format that its ending names. The files of a data set have `options`."""
    ending, compression, is_piece = file_endings(path)
    if (compression or ending == ".parquet") and _IN_ARCHIVE not in path and not read_range(path, 0, 1)[1]:
        yield Record(path, fault=f"has 0 bytes, which no whole {compression or ending} file has")
    elif ending == ".parquet":
        yield from _parquet(path, text_field)
    elif ending in DELIMITERS or (options and options.delimiter and ending != ".zip"):
        yield from _table(path, text_field, options or ReadOptions())
    elif options and ending == ".zip":
        with open_stream(path) as file, zipfile.ZipFile(file) as archive:
            names = sorted(name for name in archive.namelist() if not re.search(r"(^|/)(\.|__)|/$", name))
        for name in names:
            if file_endings(name)[0] in {".parquet", *JSON_LINES, *DELIMITERS}:
                yield from file_records(f"{path}::{name}", text_field, options)
    elif options:
        yield from _json_list_or_lines(path, text_field, options.list_key)
    # The name a.jsonl.md fits both a piece and a note, so the content decides.
    elif ending in JSON_LINES or (is_piece and ending not in TEXT):
        yield from _json_lines(path, text_field)
    else:
        yield from _text_or_json_lines(path, text_field)


def with_read_errors(name: str, read: Callable[[], Iterator[Record]]) -> Iterator[Record]:
    place = None
    try:
        for record in read():
            place = record.place
            yield record
    except InputError:
        raise
    except Exception as error:  # Each decompressor and reader has errors of its own.
        where = f"past {place}" if place and place != name else name
        raise InputError(f"cannot read {where}: {error}") from None


@contextmanager
def _open_bytes(path: str) -> Iterator[IO[bytes]]:
    archive, is_inside, name = path.partition(_IN_ARCHIVE)
    with ExitStack() as stack:
        file = stack.enter_context(open_stream(f"{archive}.zip" if is_inside else path))
        yield stack.enter_context(zipfile.ZipFile(file).open(name)) if is_inside else file


@contextmanager
def _open_text(path: str, newline: str | None = None) -> Iterator[TextIO]:
    with _open_bytes(path) as file:
        compression = file_endings(path)[1]
        content = _DECOMPRESSORS[compression](file) if compression else file
        # Bad bytes are let through, to be named with their line when the record is checked.
        with io.TextIOWrapper(content, encoding="utf-8-sig", errors="surrogateescape", newline=newline) as text:
            yield text


def _text_or_json_lines(path: str, text_field: str | None) -> Iterator[Record]:
    with _open_text(path) as file:
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if _is_json_lines(text, text_field):
        del text
        yield from _json_lines(path, text_field)
        return
    if text_field is None:
        raise InputError(f"{path} has no rows: it is neither JSON Lines nor a .csv, .tsv or .parquet file")
    if (bad := _first_non_text(text)) is None and "\0" in text:
        bad = text.index("\0")
    if bad is not None:
        line = text.count("\n", 0, bad) + 1
        yield Record(f"{path}, line {line}", fault="not UTF-8 text")
    else:
        yield checked(path, text)


def _is_json_lines(text: str, text_field: str | None) -> bool:
    """Whether most of the first lines are JSON objects. A lone one needs the text field, or it is just JSON."""
    lines = [line[0].rstrip() for line in islice(re.finditer(r"[^\s\ufeff].*", text), _TELLING_LINES)]
    # The first may be damaged or cut, but prose that goes on to quote some records is prose.
    if not lines or not (lines[0].startswith("{") or lines[0].endswith("}")):
        return False
    rows = [row for line in lines if (row := _parse_line("", line, None).row)]
    return 2 * len(rows) > len(lines) and (len(rows) > 1 or text_field is None or text_field in rows[0])


def _json_lines(path: str, text_field: str | None) -> Iterator[Record]:
    with _open_text(path) as file:
        read_line = partial(file.readline, MAX_DOCUMENT_CHARACTERS + 1)
        for number, line in enumerate(iter(read_line, ""), 1):
            place = f"{path}, line {number}"
            if len(line.removesuffix("\n")) > MAX_DOCUMENT_CHARACTERS:
                yield checked(place, line)
                while line and not line.endswith("\n"):
                    line = read_line()
            elif line := line.lstrip("\ufeff").strip():  # Files joined with `cat` keep their marks.
                yield _parse_line(place, line, text_field)


def _json_list_or_lines(path: str, text_field: str | None, list_key: str | None) -> Iterator[Record]:
    """Read a JSON file of a data set, which may hold one list of rows or texts, or a single row on several lines."""
    with _open_text(path) as file:
        start = file.read(1024)
        is_whole = list_key is not None or re.match(r"\s*(\[|\{ *\n)", start)
        content = _parse_json(start + file.read(), text_field) if is_whole else None
    if content is None:
        yield from _json_lines(path, text_field)
        return
    rows = content if list_key is None else content[list_key]
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield _row_record(f"{path}, row {number}", {"text": row} if isinstance(row, str) else row, text_field)


def _parse_json(text: str, text_field: str | None) -> Any:
    return _ROW_DECODER.decode(text) if text_field is None else json.loads(text)


def _parse_line(place: str, line: str, text_field: str | None) -> Record:
    try:
        row = _parse_json(line, text_field)
    except (ValueError, RecursionError) as error:
        if _first_non_text(line) is not None:
            return Record(place, fault="not UTF-8 text")
        return Record(place, fault=f"not one JSON object on a line ({getattr(error, 'msg', error)})")
    return _row_record(place, row, text_field)


def _row_record(place: str, row: Any, text_field: str | None) -> Record:
    if not isinstance(row, dict):
        return Record(place, fault=f"not a JSON object but a {type(row).__name__}")
    if text_field is None:
        return Record(place, row=row)
    if text_field not in row:
        return Record(place, fault=no_field(text_field, list(row)))
    return checked(place, row[text_field])


def _table(path: str, text_field: str | None, options: ReadOptions) -> Iterator[Record]:
    """Read a CSV or TSV file, with every value as text. In a whole row, an empty cell is a missing value."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARACTERS))
    delimiter = options.delimiter or DELIMITERS[file_endings(path)[0]]
    with _open_text(path, newline="") as file:
        quoting: Any = csv.QUOTE_NONE if options.quoting == csv.QUOTE_NONE else csv.QUOTE_MINIMAL
        rows = _table_rows(path, file, delimiter, quoting)
        names = options.columns or next(rows, ("", []))[1]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"{path} has two columns named {repeated[0]!r}")
        if names and text_field is not None and text_field not in names:
            raise InputError(f"{path}: {no_field(text_field, names)}")
        for place, cells in rows:
            if len(cells) != len(names):
                yield Record(
                    place, fault=f"has {len(cells)} cell(s) and not {len(names)}, for the columns {names[:20]}"
                )
            elif cells == names:
                yield Record(place, fault="repeats the header")
            elif text_field is None:
                yield Record(place, row={name: cell or None for name, cell in zip(names, cells, strict=True)})
            else:
                yield checked(place, cells[names.index(text_field)])


def _table_rows(path: str, file: TextIO, delimiter: str, quoting: Any) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of each row that is not blank."""
    parsed, written = tee(file)
    reader, last = csv.reader(parsed, delimiter=delimiter, quoting=quoting, strict=True), 0
    for cells in reader:
        first, last = last + 1, reader.line_num
        lines = list(islice(written, last - first + 1))
        # Many TSV files use no quoting, so a quote that begins a cell may be a part of its text.
        if delimiter == "\t" and sum(line.count("\t") == len(cells) - 1 for line in lines) > 1:
            raise InputError(
                f"{path}, line {first}: a cell begins with a quote that closes on line {last}, so these lines could "
                "be one row or several. Save the table as CSV or JSON Lines"
            )
        if "".join(cells).strip():
            yield f"{path}, line {last}", cells


def _parquet(path: str, text_field: str | None) -> Iterator[Record]:
    parquet = needed("pyarrow.parquet")
    with _open_bytes(path) as file:
        # Read on this thread and only as needed. By default Arrow reads ahead, and holds a row group's whole column.
        table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
        if text_field is not None and text_field not in table.schema_arrow.names:
            raise InputError(f"{path}: {no_field(text_field, table.schema_arrow.names)}")
        batches = table.iter_batches(256, columns=None if text_field is None else [text_field], use_threads=False)
        float32_names = [column.name for column in table.schema_arrow if column.type == "float32"]
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            # As a Python float, a float32 0.1 would be spelled 0.10000000149011612.
            row |= {name: np.float32(row[name]) for name in float32_names if row.get(name) is not None}
            yield _row_record(f"{path}, row {number}", row, text_field)


def no_field(text_field: str, present: list[str]) -> str:
    return f"no field {text_field!r}; choose one of {present[:20]} with --text-field"


def _first_non_text(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def checked(place: str, text: Any) -> Record:
    if isinstance(text, bytes):  # Some writers of Parquet do not mark strings as UTF-8.
        text = text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        return Record(place, fault=f"the text is {'null' if text is None else type(text).__name__}, not a string")
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        return Record(place, fault=f"over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; split it up")
    if _first_non_text(text) is not None:
        return Record(place, fault="not UTF-8 text")
    return Record(place, text)
