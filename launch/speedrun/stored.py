"""speedrun.json, and the name of the folder's lock. `ncp status` reads them too, so this imports no PyTorch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ...errors import InputError
from ...files import write_whole
from ...redaction import redact
from ...settings import require

FORMAT_VERSION = 2
PLAN, LOCK = "speedrun.json", "speedrun"
Built = TypeVar("Built")


def read_plan(folder: Path, build: Callable[[dict[str, Any]], Built]) -> Built | None:
    """None for a folder that has no plan. `build` makes of its values what the caller needs."""
    path = folder / PLAN
    if not path.exists():
        return None
    try:
        values = json.loads(path.read_bytes())
        version = values.pop("version")
        require(version <= FORMAT_VERSION, f"{path} has format {version}, newer than this release")
        return build(values)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None


def write_plan(folder: Path, values: dict[str, Any]) -> None:
    write_whole(folder / PLAN, json.dumps({"version": FORMAT_VERSION, **redact(values)}, indent=1) + "\n")
