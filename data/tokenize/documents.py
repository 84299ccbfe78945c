"""Documents from text files, JSON Lines, CSV, Parquet and Hugging Face data sets, one at a time."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from itertools import islice, tee
from typing import IO, Any, NamedTuple, TextIO

import numpy as np

from ...errors import InputError
from ...extras import needed
from ..config import DATA_SET_PREFIX, absolute_path, is_data_set, is_remote
from ..remote.storage import is_web, list_folder, match, open_stream, read_range, real_path
from .data_sets import DataSetSplit, ReadOptions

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
_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
#: A file with one of these endings may hold rows, but is not taken from a folder.
_MAY_HOLD_ROWS = (".json", ".arrow", ".zip", *_DELIMITERS)
#: Joins the path of a data set's zip archive and the name of a file in it.
_IN_ARCHIVE = ".zip::"
#: The name of a piece that `split` or the like cut from JSON Lines; not that of a copy or a checksum beside them.
_PIECE = re.compile(r"\.(jsonl|ndjson)[._-]?(part[._-]?)?([a-z]{2}|a[a-r][a-z]|aa[a-z]+|z[a-z]{3}|\d+(-of-\d+)?)$")
#: How many lines decide whether a file with another ending is JSON Lines.
_TELLING_LINES = 8
_PROSE = ".txt .text .md .markdown .rst .tex .html .htm"
_CODE = ".py .c .h .cc .cpp .hpp .cu .rs .go .java .js .ts .sh .rb .php .cs .kt .scala .swift .lua .jl .r .sql"
_TEXT = set(f"{_PROSE} {_CODE}".split())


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


@dataclass(frozen=True)
class Input:
    """One file, or one file's worth of a data set: the unit that a resumed run skips unread."""

    name: str
    #: Changes when the content does.
    stamp: Callable[[], Any]
    records: Callable[[], Iterator[Record]]
    #: The files that it is read from, where they are known.
    paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class Selection:
    """Which documents to take from the inputs."""

    #: None takes whole rows, and so no plain text files.
    text_field: str | None = "text"
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    subset: str | None = None
    split: str | None = None
    revision: str | None = None


def find_inputs(
    arguments: list[str], selection: Selection, out: str, library_types: bool = False
) -> tuple[list[Input], Counter[str]]:
    """Return the inputs in a fixed order, and the files skipped in folders, counted by their endings.

    With `library_types`, a data set's rows have the types that `datasets` infers, and a folder's tables are skipped
    and not refused, as stored runs may need.
    """
    has_data_set = any(map(is_data_set, arguments))
    if (selection.subset or selection.split or selection.revision) and not has_data_set:
        raise InputError(f"--subset, --split and --revision need a data set, written {DATA_SET_PREFIX}OWNER/NAME")
    inputs: dict[Hashable, Input] = {}
    skipped = Counter[str]()
    for argument in arguments:
        if is_data_set(argument):
            parts = _data_set_inputs(argument.removeprefix(DATA_SET_PREFIX), selection, library_types)
            found: list[tuple[Hashable, Input]] = [
                (_identity(part.paths[0]) if part.paths else part.name, part) for part in parts
            ]
        else:
            paths = match(absolute_path(argument))
            files = (file for path in paths for file in _files(path, selection, out, skipped))
            found = [(_identity(file), _file_input(file, selection.text_field)) for file in files]
        if not found and selection.text_field is None:
            raise InputError(f"{argument} holds no JSON Lines or Parquet files; name CSV files by a glob")
        left_out = sorted(ending for ending in skipped if ending.startswith(_MAY_HOLD_ROWS))
        if left_out and selection.text_field is None and not library_types:
            raise InputError(
                f"{argument} holds {' and '.join(left_out)} files, but a folder gives only JSON Lines and Parquet. "
                "In place of the folder, name the files to read, one by one or by globs"
            )
        if not found:
            raise InputError(f"{argument} holds no text, JSON Lines or Parquet files; --include takes others")
        for identity, each in found:
            inputs.setdefault(identity, each)
    return list(inputs.values()), skipped


def _identity(path: str) -> Hashable:
    """The same for all the names of one file."""
    with suppress(OSError):  # Reading it will tell what is wrong.
        # Some network file systems give unrelated files one inode number, but then no second link.
        if not is_remote(path) and (status := os.stat(path)).st_nlink > 1:
            return status.st_dev, status.st_ino
    return real_path(path)


def _endings(path: str) -> tuple[str, str, bool]:
    """The ending that gives the format, that of the compression if any, and whether it is a piece of JSON Lines."""
    name = (path.partition("?")[0] if is_web(path) else path).lower()
    stem, compression = posixpath.splitext(name)
    if compression not in _DECOMPRESSORS:
        stem, compression = name, ""
    return posixpath.splitext(stem)[1], compression, bool(_PIECE.search(stem))


def _files(path: str, selection: Selection, out: str, skipped: Counter[str]) -> list[str]:
    below = list_folder(path)
    if below is None:
        if not is_remote(path) and not os.path.exists(path):
            raise InputError(f"{path} does not exist (a Hugging Face data set is written {DATA_SET_PREFIX}OWNER/NAME)")
        if not is_remote(path) and not os.path.isfile(path):
            raise InputError(f"{path} is a pipe or a device, which a resumed run could not read again")
        return [path]

    def matches(file: str, patterns: list[str]) -> bool:
        relative = file[len(path) :].strip("/")
        return any(fnmatch(part, pattern) for part in (relative, *relative.split("/")) for pattern in patterns)

    files = []
    for file in below:
        if file.startswith(f"{out}/") and out.startswith(f"{path}/"):
            continue
        if matches(file, selection.exclude) or (selection.include and not matches(file, selection.include)):
            continue
        ending, compression, is_piece = _endings(file)
        # A plain .json in a folder is mostly metadata, but Dolma's JSON Lines end in .json.gz.
        is_records = ending in {".parquet", *_JSON_LINES} and (ending != ".json" or compression)
        may_serve = ending == ".jl" if selection.text_field is None else ending in _TEXT
        if selection.include or is_records or is_piece or may_serve:
            files.append(file)
        else:
            skipped[ending + compression or "no ending"] += 1
    return files


def _file_input(path: str, text_field: str | None, options: ReadOptions | None = None) -> Input:
    def stamp() -> Any:
        if is_remote(path):
            return path, read_range(path, 0, 1)[1]
        return path, read_range(path, 0, 0)[1], os.stat(path).st_mtime_ns

    if _endings(path)[0] == ".arrow":
        raise InputError(f"{path} is a table; give its folder as a data set: {DATA_SET_PREFIX}{os.path.dirname(path)}")
    return Input(path, stamp, partial(_guarded, path, partial(_file_records, path, text_field, options)), (path,))


def _file_records(path: str, text_field: str | None, options: ReadOptions | None = None) -> Iterator[Record]:
    """Read a file in the format that its ending names. The files of a data set have `options`."""
    ending, compression, is_piece = _endings(path)
    if (compression or ending == ".parquet") and _IN_ARCHIVE not in path and not read_range(path, 0, 1)[1]:
        yield Record(path, fault=f"has 0 bytes, which no whole {compression or ending} file has")
    elif ending == ".parquet":
        yield from _parquet(path, text_field)
    elif ending in _DELIMITERS or (options and options.delimiter and ending != ".zip"):
        yield from _table(path, text_field, options or ReadOptions())
    elif options and ending == ".zip":
        with open_stream(path) as file, zipfile.ZipFile(file) as archive:
            names = sorted(name for name in archive.namelist() if not re.search(r"(^|/)(\.|__)|/$", name))
        for name in names:
            if _endings(name)[0] in {".parquet", *_JSON_LINES, *_DELIMITERS}:
                yield from _file_records(f"{path}::{name}", text_field, options)
    elif options:
        yield from _json_list_or_lines(path, text_field, options.list_key)
    # The name a.jsonl.md fits both a piece and a note, so the content decides.
    elif ending in _JSON_LINES or (is_piece and ending not in _TEXT):
        yield from _json_lines(path, text_field)
    else:
        yield from _text_or_json_lines(path, text_field)


def _guarded(name: str, read: Callable[[], Iterator[Record]]) -> Iterator[Record]:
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
        compression = _endings(path)[1]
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
        return Record(place, fault=_no_field(text_field, list(row)))
    return checked(place, row[text_field])


def _table(path: str, text_field: str | None, options: ReadOptions) -> Iterator[Record]:
    """Read a CSV or TSV file, with every value as text. In a whole row, an empty cell is a missing value."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARACTERS))
    delimiter = options.delimiter or _DELIMITERS[_endings(path)[0]]
    with _open_text(path, newline="") as file:
        quoting: Any = csv.QUOTE_NONE if options.quoting == csv.QUOTE_NONE else csv.QUOTE_MINIMAL
        rows = _table_rows(path, file, delimiter, quoting)
        names = options.columns or next(rows, ("", []))[1]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"{path} has two columns named {repeated[0]!r}")
        if names and text_field is not None and text_field not in names:
            raise InputError(f"{path}: {_no_field(text_field, names)}")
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
            raise InputError(f"{path}: {_no_field(text_field, table.schema_arrow.names)}")
        batches = table.iter_batches(256, columns=None if text_field is None else [text_field], use_threads=False)
        float32_names = [column.name for column in table.schema_arrow if column.type == "float32"]
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            # As a Python float, a float32 0.1 would be spelled 0.10000000149011612.
            row |= {name: np.float32(row[name]) for name in float32_names if row.get(name) is not None}
            yield _row_record(f"{path}, row {number}", row, text_field)


def _data_set_inputs(name: str, selection: Selection, library_types: bool) -> list[Input]:
    data_set = DataSetSplit(name, selection.subset, selection.split or "train", selection.revision)
    if not library_types:
        _check_no_file_is_left_out(data_set)
    if selection.text_field is None:
        return _downloaded_data_set(data_set, library_types)
    return _streamed_data_set(data_set, selection.text_field)


def _check_no_file_is_left_out(data_set: DataSetSplit) -> None:
    """Refuse a folder of which `datasets` would ignore some data, as it does by the files' names and formats."""
    with data_set.opening() as datasets:
        chosen, ignored = data_set.chosen_by_guess(datasets), datasets.data_files.FILES_TO_IGNORE
    if chosen is None:
        return
    endings = {".jsonl", ".ndjson", ".parquet", *_DELIMITERS, *(_endings(path)[0] for path in chosen)}
    known = set(map(real_path, chosen))
    for path in list_folder(data_set.name) or []:
        if _endings(path)[0] in endings and os.path.basename(path) not in ignored and real_path(path) not in known:
            raise InputError(
                f"{path} would be in no split of the data set {data_set.name}, because of its name or format. "
                f"Name the files without {DATA_SET_PREFIX}, or list them under `configs` in the folder's README.md"
            )


def _streamed_data_set(data_set: DataSetSplit, text_field: str) -> list[Input]:
    with data_set.opening() as datasets:
        builder = data_set.builder(datasets)
        own = data_set.files(builder)
        stream: Any = None if own else builder.as_streaming_dataset(data_set.split)
    if not own and stream.column_names is not None and text_field not in stream.column_names:
        raise InputError(f"{data_set.name}: {_no_field(text_field, stream.column_names)}")
    # Addresses on the Hub hold the commit, so a data set that has moved on is noticed.
    files = builder.config.data_files[data_set.split]
    count = len(files) if own else stream.num_shards

    def part(index: int) -> Input:
        label = f"{DATA_SET_PREFIX}{data_set.name}, part {index + 1} of {count}"

        def records() -> Iterator[Record]:
            if own:
                return _file_records(own.paths[index], text_field, own.options)
            rows = enumerate(stream.shard(count, index).select_columns([text_field]), 1)
            return (checked(f"{label}, row {number}", row[text_field]) for number, row in rows)

        def stamp() -> Any:
            span = slice(index, index + 1) if len(files) == count else slice(None)
            return label, files[span], files.origin_metadata[span]

        return Input(label, stamp, partial(_guarded, label, records), (own.paths[index],) if own else ())

    return [part(index) for index in range(count)]


def _downloaded_data_set(data_set: DataSetSplit, library_types: bool) -> list[Input]:
    """Rows are read at every start of a run, perhaps without a network, so they are downloaded and not streamed."""
    label = f"{DATA_SET_PREFIX}{data_set.name}"
    with data_set.opening("\nFor a machine without a network, run `ncp fetch` on one that has.") as datasets:
        if not library_types and (own := data_set.downloaded_files(datasets)):
            return [_file_input(path, None, own.options) for path in own.paths]
        rows = datasets.load_dataset(data_set.name, data_set.subset, split=data_set.split, revision=data_set.revision)

    def records() -> Iterator[Record]:
        return (Record(f"{label}, row {number}", row=row) for number, row in enumerate(rows, 1))

    return [Input(label, lambda: rows.cache_files, partial(_guarded, label, records))]


def _no_field(text_field: str, present: list[str]) -> str:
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
