"""Models on the Hugging Face Hub, written `owner/name` or `owner/name@revision`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ...data.tokenize.tokenizer_files import HUB_FILES, is_hub_name
from ...errors import InputError
from ..user_code import STORED_FILES
from .folder import ADAPTER, CONFIG, INDEX, SINGLE, format_of, refuse_adapter, weight_files
from .stored_config import read_json

#: No code and no pickles.
FILES = [INDEX, *HUB_FILES]
#: Our docs keep their files in these, so `runs/x` is a path even where there is no such folder.
LOCAL_FOLDERS = ("runs", "exports", "checkpoints", "shards")


def is_hub_model(name: str) -> bool:
    owner, slash, _ = name.partition("@")[0].partition("/")
    return bool(slash) and owner not in LOCAL_FOLDERS and is_hub_name(name)


def download_model(name: str, trust_code: bool = False, with_weights: bool = True, **options: Any) -> Path:
    """The model's folder in the Hub's cache. Without a network, that is what an earlier call left there."""
    folder = _download(name, [CONFIG, INDEX, ADAPTER], options)
    # A model that we cannot run is refused before its weights are fetched.
    refuse_adapter(folder)
    stored = read_json(folder / CONFIG)
    format_of(stored).read_config(stored)
    if not with_weights:
        return folder
    with suppress(InputError):  # A cache that an earlier release filled lacks these, and must still work offline.
        _download(name, ["README.md", "lineage.json"], options)
    if (folder / INDEX).exists():  # a single file takes precedence over the shards, so look for one first
        folder = _download(name, [SINGLE], options)
    return _download(name, [*FILES, *weight_files(folder), *[STORED_FILES] * trust_code], options)


def _download(name: str, files: list[str], options: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=files, **options))
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        raise InputError(
            f"there is no model at the path {name}, and the Hub gave none of that name: "
            f"{' '.join(str(error).split())[:300]}\nFor a machine without a network, run `ncp fetch` on one that has."
        ) from None
