"""Documents from text files, JSON Lines, Parquet and Hugging Face data sets, one at a time."""

import bz2
import gzip
import io
import json
import lzma
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TextIO

from ...errors import InputError
from ...extras import needed
from ..config import DATA_SET_PREFIX, absolute_path, is_data_set, is_remote
from ..remote.storage import is_web, list_folder, match, open_stream, read_range, real_path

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
#: The name of a piece that `split` or the like cut from JSON Lines; not that of a copy or a checksum beside them.
_PIECE = re.compile(r"\.(jsonl|ndjson)[._-]?(part[._-]?)?([a-z]{2}|a[a-r][a-z]|aa[a-z]+|z[a-z]{3}|\d+(-of-\d+)?)$")
#: How many lines decide whether a file with another ending is JSON Lines.
_TELLING_LINES = 8
_PROSE = ".txt .text .md .markdown .rst .tex .html .htm"
_CODE = ".py .c .h .cc .cpp .hpp .cu .rs .go .java .js .ts .sh .rb .php .cs .kt .scala .swift .lua .jl .r .sql"
_TEXT = set(f"{_PROSE} {_CODE}".split())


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


def find_inputs(arguments: list[str], selection: Selection, out: str) -> tuple[list[Input], Counter[str]]:
    """The inputs in a fixed order, and the files skipped in folders, counted by their endings."""
    has_data_set = any(map(is_data_set, arguments))
    if (selection.subset or selection.split or selection.revision) and not has_data_set:
        raise InputError(f"--subset, --split and --revision need a data set, written {DATA_SET_PREFIX}OWNER/NAME")
    inputs: dict[Hashable, Input] = {}
    skipped = Counter[str]()
    for argument in arguments:
        if is_data_set(argument):
            parts = _data_set_inputs(argument.removeprefix(DATA_SET_PREFIX), selection)
            found: list[tuple[Hashable, Input]] = [(part.name, part) for part in parts]
        else:
            paths = match(absolute_path(argument))
            files = (file for path in paths for file in _files(path, selection, out, skipped))
            found = [(_identity(file), _file_input(file, selection.text_field)) for file in files]
        if not found and selection.text_field is None:
            raise InputError(f"{argument} holds no JSON Lines or Parquet files")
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


def _file_input(path: str, text_field: str | None) -> Input:
    def stamp() -> Any:
        if is_remote(path):
            return path, read_range(path, 0, 1)[1]
        return path, read_range(path, 0, 0)[1], os.stat(path).st_mtime_ns

    ending, compression, is_piece = _endings(path)
    if ending in (".csv", ".tsv", ".arrow"):
        raise InputError(f"{path} is a table; give its folder as a data set: {DATA_SET_PREFIX}{os.path.dirname(path)}")
    # The name a.jsonl.md fits both a piece and a note, so the content decides.
    is_json_lines = ending in _JSON_LINES or (is_piece and ending not in _TEXT)
    read = _json_lines if is_json_lines else _parquet if ending == ".parquet" else _text_or_json_lines

    def records() -> Iterator[Record]:
        if (compression or read is _parquet) and not read_range(path, 0, 1)[1]:
            yield Record(path, fault=f"has 0 bytes, which no whole {compression or ending} file has")
        else:
            yield from read(path, text_field)

    return Input(path, stamp, partial(_guarded, path, records))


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
def _open_text(path: str) -> Iterator[TextIO]:
    with open_stream(path) as file:
        compression = _endings(path)[1]
        content = _DECOMPRESSORS[compression](file) if compression else file
        # Bad bytes are let through, to be named with their line when the record is checked.
        with io.TextIOWrapper(content, encoding="utf-8-sig", errors="surrogateescape") as text:
            yield text


def _text_or_json_lines(path: str, text_field: str | None) -> Iterator[Record]:
    with _open_text(path) as file:
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if _is_json_lines(text, text_field):
        del text
        yield from _json_lines(path, text_field)
        return
    if text_field is None:
        raise InputError(f"{path} has no rows: it is neither JSON Lines nor a .parquet file")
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


def _parse_line(place: str, line: str, text_field: str | None) -> Record:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        if _first_non_text(line) is not None:
            return Record(place, fault="not UTF-8 text")
        return Record(place, fault=f"not one JSON object on a line ({getattr(error, 'msg', error)})")
    if not isinstance(row, dict):
        return Record(place, fault=f"not a JSON object but a {type(row).__name__}")
    if text_field is None:
        return Record(place, row=row)
    if text_field not in row:
        return Record(place, fault=_no_field(text_field, list(row)))
    return checked(place, row[text_field])


def _parquet(path: str, text_field: str | None) -> Iterator[Record]:
    parquet = needed("pyarrow.parquet")
    with open_stream(path) as file:
        # By default Arrow holds a whole column of a row group in memory.
        table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
        if text_field is None:
            rows = (row for batch in table.iter_batches(256, use_threads=False) for row in batch.to_pylist())
            yield from (Record(f"{path}, row {number}", row=row) for number, row in enumerate(rows, 1))
            return
        if text_field not in table.schema_arrow.names:
            raise InputError(f"{path}: {_no_field(text_field, table.schema_arrow.names)}")
        batches = table.iter_batches(256, columns=[text_field], use_threads=False)
        for number, text in enumerate((text for batch in batches for text in batch[0].to_pylist()), 1):
            yield checked(f"{path}, row {number}", text)


def _data_set_inputs(name: str, selection: Selection) -> list[Input]:
    datasets = needed("datasets")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report the name to a host other than the Hub.
    split, text_field = selection.split or "train", selection.text_field
    if text_field is None:
        return [_cached_data_set(datasets, name, split, selection)]
    try:
        builder = datasets.load_dataset_builder(name, selection.subset, revision=selection.revision)
        data_set = builder.as_streaming_dataset(split)
    except Exception as error:  # From the Hub's client, its HTTP library or the data set's own card.
        raise InputError(f"cannot open the data set {name}: {error}") from None
    if data_set.column_names is not None and text_field not in data_set.column_names:
        raise InputError(f"{name}: {_no_field(text_field, data_set.column_names)}")
    # Addresses on the Hub hold the commit, so a data set that has moved on is noticed.
    files = builder.config.data_files[split]

    def part(index: int) -> Input:
        label = f"{DATA_SET_PREFIX}{name}, part {index + 1} of {data_set.num_shards}"

        def records() -> Iterator[Record]:
            rows = data_set.shard(data_set.num_shards, index).select_columns([text_field])
            for number, row in enumerate(rows, 1):
                yield checked(f"{label}, row {number}", row[text_field])

        own = slice(index, index + 1) if len(files) == data_set.num_shards else slice(None)
        return Input(label, lambda: (label, files[own], files.origin_metadata[own]), partial(_guarded, label, records))

    return [part(index) for index in range(data_set.num_shards)]


def _cached_data_set(datasets: Any, name: str, split: str, selection: Selection) -> Input:
    """Rows are read at every start of a run, perhaps without a network, so they are downloaded and not streamed."""
    label = f"{DATA_SET_PREFIX}{name}"
    try:
        rows = datasets.load_dataset(name, selection.subset, split=split, revision=selection.revision)
    except Exception as error:
        advice = "For a machine without a network, run `ncp fetch` on one that has."
        raise InputError(f"cannot open the data set {name}: {error}\n{advice}") from None

    def records() -> Iterator[Record]:
        return (Record(f"{label}, row {number}", row=row) for number, row in enumerate(rows, 1))

    return Input(label, lambda: rows.cache_files, partial(_guarded, label, records))


def _no_field(text_field: str, present: list[str]) -> str:
    return f"no field {text_field!r}; choose one of {present[:20]} with --text-field"


def _first_non_text(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def checked(place: str, text: Any) -> Record:
    if not isinstance(text, str):
        return Record(place, fault=f"the text is {'null' if text is None else type(text).__name__}, not a string")
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        return Record(place, fault=f"over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; split it up")
    if _first_non_text(text) is not None:
        return Record(place, fault="not UTF-8 text")
    return Record(place, text)
