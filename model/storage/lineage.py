"""What a model descends from. Checkpoints and exports carry the whole record, so it outlives every ancestor."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from ...data.consumed import Consumed, Cursor
from ...errors import InputError
from ...settings import require
from .base import places_of
from .checkpoint import Checkpoint, checkpoints_in, run_of
from .hub import is_hub_model
from .loading import StoredModel, open_model
from .manifest import Lineage, Stage
from .stored_config import read_json

LINEAGE_FILE, LINEAGE_VERSION = "lineage.json", 1
#: The keys of a model card's metadata that state its licence, each with the values that are passed on.
_LICENCE_KEYS = {"license": r"[\w .+-]+", "license_name": r"[\w .+-]+", "license_link": r"https?://[\w./%#~+-]+"}
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")

#: Works out what a checkpoint's run has read, for the versions that did not record it.
Reconstruct = Callable[[Checkpoint], Consumed]


def unknown_sources(stored: Checkpoint) -> Consumed:
    """Return the names of a run's sources without their contents. That keeps a branch from repeating their order."""
    recipe = stored.manifest.recipe
    matches = (re.fullmatch(r"(shards of source |data\.pairs\.)(.+)", key) for key in stored.manifest.data)
    seq_len = 0 if recipe["data"].get("pairs") else recipe["data"]["seq_len"]
    return Consumed(tuple(Cursor(seq_len, (), recipe["run"]["seed"], match[2], 1) for match in matches if match))


def lineage_of(
    stored: StoredModel, reconstruct: Reconstruct = unknown_sources, descendants: frozenset[str] = frozenset()
) -> Lineage:
    """Return the lineage that a run inherits if it starts from this model."""
    if not isinstance(stored, Checkpoint):
        return _of_folder(stored.path)
    manifest = stored.manifest
    before = manifest.lineage or Lineage(_hub_parent(stored))
    if manifest.lineage is None and manifest.sha256 not in descendants and (parent := _find_parent(stored)):
        before = lineage_of(parent, reconstruct, descendants | {manifest.sha256})
    consumed = before.consumed.followed_by(manifest.consumed or reconstruct(stored))
    return replace(before, stages=(*before.stages, _stage_of(stored)), consumed=consumed)


def write_lineage(folder: Path, stored: StoredModel, reconstruct: Reconstruct) -> None:
    if (lineage := lineage_of(stored, reconstruct)).stages:
        content = json.dumps({"version": LINEAGE_VERSION} | asdict(lineage))
        (folder / LINEAGE_FILE).write_text(content + "\n", encoding="utf-8")


def _stage_of(stored: Checkpoint) -> Stage:
    recipe = stored.manifest.recipe
    train, graft = recipe["train"], recipe.get("graft", {})
    is_graft = any(graft.get(key) is not None for key in ("routes", "concept_layers", "after"))
    if method := recipe.get("adapt", {}).get("method"):
        kind = f"{method} adaptation"
    elif is_graft and stored.config.grafted and train["init_with"] == "weights":
        kind = "graft"
    else:
        kind = "continued training" if train["init_from"] else "pretraining"
    return Stage(kind, stored.step, stored.manifest.tokens, recipe["data"]["seq_len"], train["init_with"] == "progress")


def _of_folder(folder: Path) -> Lineage:
    card = _card_metadata(folder)
    if (path := folder / LINEAGE_FILE).is_file():
        values = read_json(path)
        try:
            version = values.pop("version")
            require(version <= LINEAGE_VERSION, f"{path} has version {version}, newer than this release: upgrade")
            lineage = Lineage.from_dict(values)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path} is damaged ({error!r}); without that file the model has no ancestors") from None
    else:
        lineage = Lineage(folder.resolve().name)
    # The Hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
    if match := re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/[^/]+$", folder.resolve().as_posix()):
        lineage = Lineage("/".join(match.groups()), consumed=lineage.consumed)
    stated = {key: card[key] for key in _LICENCE_KEYS if key in card} or lineage.licence
    valid = {
        key: str(stated[key]) for key, form in _LICENCE_KEYS.items() if re.fullmatch(form, str(stated.get(key, "")))
    }
    return replace(lineage, licence=valid)


def _card_metadata(folder: Path) -> dict[str, Any]:
    """Return the single values in the YAML front matter of a folder's README.md. A list gives its first item."""
    with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
        if match := re.match(r"\s*---\n(.*?)\n---", (folder / "README.md").read_text("utf-8-sig"), re.DOTALL):
            metadata = yaml.load(match[1], yaml.BaseLoader)  # which reads every value as text
            entries = metadata.items() if isinstance(metadata, dict) else ()
            firsts = ((key, value[0] if isinstance(value, list) and value else value) for key, value in entries)
            return {key: value for key, value in firsts if isinstance(value, str)}
    return {}


def _hub_parent(stored: Checkpoint) -> str | None:
    source = stored.manifest.recipe["train"]["init_from"]
    name = source.partition("@")[0] if source and not os.path.isabs(source) and is_hub_model(source) else ""
    return name if _HUB_NAME.fullmatch(name) else None


def _find_parent(stored: Checkpoint) -> StoredModel | None:
    """Look on this machine for the parent of a run that began before version 3, and so recorded no lineage."""
    manifest = stored.manifest
    if not (source := manifest.recipe["train"]["init_from"]):
        return None
    places = [stored.locate(source), *(places_of(manifest.base, run_of(stored.path)) if manifest.base else [])]
    identity = manifest.history and manifest.history.parent
    for place in filter(Path.is_absolute, map(Path, places)):
        # A run may have gone on since, or have been replaced by another.
        for path in [*reversed(checkpoints_in(place / "checkpoints").values()), place]:
            with suppress(InputError):
                found = open_model(path)
                if not isinstance(found, Checkpoint) or identity in (None, found.manifest.sha256):
                    return found
    return None
