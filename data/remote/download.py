"""Copies a recipe's remote shards to a folder, for machines without a network. A copy that was cut off goes on."""

import os
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...settings import require
from ..config import DataConfig, HeldOutConfig, is_remote
from ..prefetch import map_ahead
from ..shards.listing import find_manifests, held_out_files, training_files
from ..shards.manifest import MANIFEST_FILE, TOKENIZER_FILE, digest, is_held_out
from ..tokenize.documents import Selection, find_inputs
from ..tokenize.tokenizer_files import SIDE_FILES, tokenizer_path
from .storage import STREAM_BLOCK_BYTES, THREADS, MissingFile, open_stream, read_range

COPY_THREADS = 8


class Download:
    def __init__(self, config: DataConfig, general: HeldOutConfig) -> None:
        """`general` is a second held-out set, read as `data.held_out` is."""
        self.config, self.general = config, general
        self._training = training_files(config) if config.paths or config.sources or config.mix else {}
        self._held_out, self._general = (
            held_out_files(replace(config, held_out=each)) if each.windows else {}
            for each in (config.held_out, general)
        )
        read = (files for name, files in self._training.items() if config.weights.get(name, 1))
        needed = list(filter(is_remote, chain(*read, *self._held_out.values(), *self._general.values())))
        optional = [f"{file.removesuffix('.bin')}.idx" for file in needed if file.endswith(".bin")]
        for folder, manifest in find_manifests(needed).items():
            needed += [
                f"{folder}/{name}" for name in (*filter(is_held_out, manifest.shards), TOKENIZER_FILE, MANIFEST_FILE)
            ]
            optional += [f"{folder}/{name}" for name in SIDE_FILES]
        self._tokenizer = (
            tokenizer_path(config.tokenizer) if is_remote(config.tokenizer or "") and config.tokenizer else None
        )
        if self._tokenizer:
            needed.append(self._tokenizer)
            optional += [f"{posixpath.dirname(self._tokenizer)}/{name}" for name in SIDE_FILES]
        self._pair_files = {
            path: [each.name for each in find_inputs([path], Selection(None), out="")[0]]
            for pairs in config.pairs.values()
            for path in filter(is_remote, pairs.paths + pairs.held_out)
        }
        needed += chain(*self._pair_files.values())
        files = dict.fromkeys(optional, False) | dict.fromkeys(needed, True)

        def size_of(file: str) -> int | None:
            try:
                return read_range(file, 0, 1)[1]
            except MissingFile:
                if files[file]:
                    raise
                return None

        sizes = zip(files, map_ahead(size_of, files, THREADS, 4 * THREADS), strict=True)
        #: Bytes, by address.
        self.sizes = {file: size for file, size in sizes if size is not None}

    @property
    def needs_network(self) -> bool:
        return bool(self.sizes) or any(
            is_remote(each.mix or "") for each in (self.config, self.config.held_out, self.general)
        )

    def copy(self, folder: Path) -> Iterator[int]:
        """Yields the size of each file once it is whole."""
        folder.mkdir(parents=True, exist_ok=True)
        targets = {file: folder / _local_name(file) for file in self.sizes}
        owners: dict[Path, str] = {}
        for file, target in targets.items():
            require(
                owners.setdefault(target, file) == file,
                f"two addresses that differ only in their scheme, user or query would both be copied to {target}",
            )
        held = sum(each.stat().st_size for path in targets.values() for each in (path, _draft(path)) if each.exists())
        lacking, free = sum(self.sizes.values()) - held, shutil.disk_usage(folder).free
        require(
            lacking <= free, f"the shards need {lacking / 1e9:,.1f} GB more, and {folder} has {free / 1e9:,.1f} GB free"
        )
        return map_ahead(lambda file: _copy(file, targets[file], self.sizes[file]), targets, COPY_THREADS, THREADS)

    def local_configs(self, folder: Path) -> tuple[DataConfig, HeldOutConfig]:
        """The same sources in the same order, so a run may switch between the two."""
        config = self.config

        def copies(paths: list[str]) -> list[str]:
            found = (self._pair_files.get(path, [path]) for path in paths)
            return [str(folder / _local_name(file)) if is_remote(file) else file for file in chain(*found)]

        local = replace(
            config,
            **_selection(config, self._training, folder),
            held_out=replace(config.held_out, **_selection(config.held_out, self._held_out, folder)),
            tokenizer=copies([self._tokenizer])[0] if self._tokenizer else config.tokenizer,
            pairs={
                name: replace(each, paths=copies(each.paths), held_out=copies(each.held_out))
                for name, each in config.pairs.items()
            },
        )
        return local, replace(self.general, **_selection(self.general, self._general, folder))


def _local_name(file: str) -> str:
    """A local file keeps its whole path."""
    if not is_remote(file):
        return file
    parts = file.partition("://")[2].partition("?")[0].split("/")
    require(".." not in parts, f"cannot copy {file}, whose address leads out of its folder")
    return "/".join(filter(None, [parts[0].rpartition("@")[2].replace(":", "_"), *parts[1:]]))


def _selection(given: DataConfig | HeldOutConfig, files: dict[str, list[str]], folder: Path) -> dict[str, Any]:
    empty: dict[str, Any] = {"paths": [], "sources": {}, "mix": None, "mix_base": None, "mix_tokenizer": None}
    if not (given.mix and files):
        return empty | {"sources": {name: [str(folder / _local_name(f)) for f in each] for name, each in files.items()}}
    # Only a mix file can name a shard twice.
    lines = "".join(f"{name},{_local_name(file)}\n" for name, each in files.items() for file in each)
    (mix := folder / f"mix-{digest(lines)}.txt").write_text(lines, encoding="utf-8")
    return empty | {"mix": str(mix)}


def _draft(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def _copy(file: str, target: Path, size: int) -> int:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with open_stream(file) as source, _draft(target).open("ab") as draft:
            source.seek(draft.tell())
            shutil.copyfileobj(source, draft, STREAM_BLOCK_BYTES)
            draft.flush()
            os.fsync(draft.fileno())
        _draft(target).replace(target)
    if (found := target.stat().st_size) != size:
        raise InputError(f"{target} has {found:,} bytes, but {file} has {size:,}: delete the copy to fetch it again")
    return size
