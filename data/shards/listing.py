"""From the paths and mix files of a recipe to each source's files, and the manifests that describe them."""

import os
import posixpath
from collections.abc import Iterable
from dataclasses import asdict, fields
from functools import partial
from typing import Any

from ...errors import InputError
from ..config import DataConfig, HeldOutConfig, is_data_set, is_remote
from ..prefetch import map_ahead
from ..remote.facts import RemoteFacts
from ..remote.storage import THREADS, distinct, is_web, list_folder, match, reach_host, read_all
from .manifest import HELD_OUT_FOLDER, MANIFEST_FILE, Manifest, read_manifest
from .parts import refuse_missing_parts

SHARD_ENDINGS = (".npy", ".bin")
_DOCUMENT_ENDINGS = (".txt", ".md", ".json", ".jsonl", ".csv", ".parquet", ".arrow", ".gz", ".zst", ".zstd")


def training_files(config: DataConfig, facts: RemoteFacts | None = None) -> dict[str, list[str]]:
    files = _files(config, "corpus", config.mix_base, config.mix_tokenizer or config.tokenizer, facts or RemoteFacts())
    if not files:
        raise InputError("the recipe names no shards: set data.paths, data.sources or data.mix")
    return files


def held_out_files(config: DataConfig, facts: RemoteFacts | None = None) -> dict[str, list[str]]:
    held_out = config.held_out
    tokenizer = held_out.mix_tokenizer or config.mix_tokenizer or config.tokenizer
    return _files(held_out, "held_out", held_out.mix_base or config.mix_base, tokenizer, facts or RemoteFacts())


def names_shards(pattern: str) -> bool:
    """And not text."""
    return not is_data_set(pattern) and any(_shards_at(path) for path in match(pattern))


def manifest_folder(path: str) -> str:
    """Where the manifest of this shard would be."""
    return posixpath.dirname(path).removesuffix(f"/{HELD_OUT_FOLDER}")


def find_manifests(paths: Iterable[str], facts: RemoteFacts | None = None) -> dict[str, Manifest]:
    """The manifests beside these shards, by folder."""
    recall = (facts or RemoteFacts()).recall
    folders = {manifest_folder(path): path for path in paths}

    def read(folder: str) -> dict[str, Any] | None:
        reach_host(folders[folder])  # Or a manifest that the host throttles would pass for one that it lacks.
        manifest = _finished_manifest(folder)
        return asdict(manifest) if manifest else None

    def find(folder: str) -> Manifest | None:
        stated = recall(folder, ["manifest", *(each.name for each in fields(Manifest))], partial(read, folder))
        return Manifest(**stated) if stated else None

    found = map_ahead(find, folders, THREADS, 4 * THREADS)
    return {folder: manifest for folder, manifest in zip(folders, found, strict=True) if manifest}


def read_mix(path: str, base: str | None, tokenizer: str | None, facts: RemoteFacts) -> dict[str, list[str]]:
    """Files by label, from lines of `label,relative/{TOKENIZER}/part.npy`."""
    try:
        text = facts.recall(path, "mix", lambda: read_all(path).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"the mix file {path} is not UTF-8 text") from None
    base = (base or posixpath.dirname(path)).rstrip("/")
    files: dict[str, list[str]] = {}
    for number, line in enumerate(text.splitlines(), 1):
        cells = [cell.strip().strip('"') for cell in line.strip().rstrip(",").split(",")]
        if not any(cells) or cells[0].startswith("#"):
            continue
        if len(cells) != 2 or not (cells[0] and cells[0].isprintable()) or not cells[1].lower().endswith(SHARD_ENDINGS):
            raise InputError(f"{path}, line {number}: expected 'label,path.npy', not {line[:100]!r}")
        label, name = cells
        if "{TOKENIZER}" in name and not tokenizer:
            raise InputError(f"{path}, line {number}: set data.mix_tokenizer to what stands for {{TOKENIZER}}")
        name = name.replace("{TOKENIZER}", tokenizer or "")
        files.setdefault(label, []).append(name if is_remote(name) else posixpath.join(base or "/", name))
    if not files:
        raise InputError(f"the mix file {path} lists no shards")
    return files


def _files(
    selection: DataConfig | HeldOutConfig, name: str, base: str | None, tokenizer: str | None, facts: RemoteFacts
) -> dict[str, list[str]]:
    if selection.mix:
        files = read_mix(selection.mix, base, tokenizer, facts)
    else:
        sources = {name: selection.paths} if selection.paths else selection.sources
        files = {
            source: distinct(file for path in paths for file in facts.recall(path, "files", partial(_expand, path)))
            for source, paths in sources.items()
        }
    # Sorted, so that the order of keys in a recipe does not change the order of the data.
    return dict(sorted(files.items()))


def _expand(pattern: str) -> list[str]:
    matches = match(pattern)
    if matches != [pattern]:
        files = [file for path in matches for file in _shards_at(path)]
    elif not (files := _shards_at(pattern)) and list_folder(pattern) is None:
        return [_single_file(pattern)]
    if not files:
        raise InputError(f"{pattern} holds no .npy or .bin shards; `ncp tokenize` makes them from text")
    return files


def _shards_at(path: str) -> list[str]:
    """A shard itself, or those below a folder, with any that a manifest lists and that have gone missing."""
    if path.lower().endswith(SHARD_ENDINGS) and not os.path.isdir(path):
        return [path]
    below = [f"{path.rstrip('/')}/{MANIFEST_FILE}"] if is_web(path) else list_folder(path) or []
    refuse_missing_parts(path, below)
    files = {file for file in below if file.lower().endswith(SHARD_ENDINGS)}
    for folder, name in map(posixpath.split, below):
        if name == MANIFEST_FILE and (manifest := _finished_manifest(folder)):
            files.update(f"{folder}/{shard}" for shard in manifest.shards)
    return sorted(files)


def _single_file(path: str) -> str:
    if path.lower().endswith(_DOCUMENT_ENDINGS):
        raise InputError(
            f"{path} is not a token shard: text needs `ncp tokenize`, a mix file goes in data.mix, "
            "and prompts with responses go in data.pairs.NAME.paths"
        )
    if is_web(path) and "." not in posixpath.basename(path):
        raise InputError(f"{path} serves no {MANIFEST_FILE}, and a web server cannot be listed: use a mix file")
    # Megatron's users name a pair of files by its common stem.
    stem = path.removesuffix(".idx")
    file = f"{stem}.bin" if stem != path or os.path.exists(f"{stem}.idx") else path
    if not (is_remote(file) or os.path.exists(file)):
        raise InputError(f"{file} does not exist")
    return file


def _finished_manifest(folder: str) -> Manifest | None:
    manifest = read_manifest(folder)
    if manifest and not manifest.finished:
        raise InputError(f"{folder} is unfinished: run the same `ncp tokenize` command again to finish it")
    return manifest
