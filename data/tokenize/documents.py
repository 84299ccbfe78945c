"""Finds the inputs that paths, globs and Hugging Face data sets name, in a fixed order."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from typing import Any

from ...errors import InputError
from ..config import DATA_SET_PREFIX, absolute_path, is_data_set, is_remote
from ..remote.storage import list_folder, match, read_range, real_path
from .data_sets import DataSetSplit, ReadOptions
from .records import (
    DELIMITERS,
    JSON_LINES,
    TEXT,
    Record,
    checked,
    file_endings,
    file_records,
    no_field,
    with_read_errors,
)

#: A file with one of these endings may hold rows, but is not taken from a folder.
_MAY_HOLD_ROWS = (".json", ".arrow", ".zip", *DELIMITERS)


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
        ending, compression, is_piece = file_endings(file)
        # A plain .json in a folder is mostly metadata, but Dolma's JSON Lines end in .json.gz.
        is_records = ending in {".parquet", *JSON_LINES} and (ending != ".json" or compression)
        may_serve = ending == ".jl" if selection.text_field is None else ending in TEXT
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

    if file_endings(path)[0] == ".arrow":
        raise InputError(f"{path} is a table; give its folder as a data set: {DATA_SET_PREFIX}{os.path.dirname(path)}")
    return Input(
        path, stamp, partial(with_read_errors, path, partial(file_records, path, text_field, options)), (path,)
    )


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
    endings = {".jsonl", ".ndjson", ".parquet", *DELIMITERS, *(file_endings(path)[0] for path in chosen)}
    known = set(map(real_path, chosen))
    for path in list_folder(data_set.name) or []:
        if file_endings(path)[0] in endings and os.path.basename(path) not in ignored and real_path(path) not in known:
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
        raise InputError(f"{data_set.name}: {no_field(text_field, stream.column_names)}")
    # Addresses on the Hub hold the commit, so a data set that has moved on is noticed.
    files = builder.config.data_files[data_set.split]
    count = len(files) if own else stream.num_shards

    def part(index: int) -> Input:
        label = f"{DATA_SET_PREFIX}{data_set.name}, part {index + 1} of {count}"

        def records() -> Iterator[Record]:
            if own:
                return file_records(own.paths[index], text_field, own.options)
            rows = enumerate(stream.shard(count, index).select_columns([text_field]), 1)
            return (checked(f"{label}, row {number}", row[text_field]) for number, row in rows)

        def stamp() -> Any:
            span = slice(index, index + 1) if len(files) == count else slice(None)
            return label, files[span], files.origin_metadata[span]

        return Input(label, stamp, partial(with_read_errors, label, records), (own.paths[index],) if own else ())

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

    return [Input(label, lambda: rows.cache_files, partial(with_read_errors, label, records))]
