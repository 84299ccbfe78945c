"""A sweep's folder: a run folder for each entry, and sweep.json, which says what each run stands for."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from ...errors import InputError
from ...files import write_whole
from ...locking import FolderLock, Taken
from ...redaction import redact
from ...settings import require

FORMAT_VERSION = 1
INDEX = "sweep.json"
#: How long a writer of the index waits for the others, each of which needs milliseconds.
LOCK_WAIT_SECONDS = 120
#: In a speedrun's folder: its sweeps.
SPEEDRUN_STAGES = "rates", "main"

RUNGS = {
    "plain": "the token layers alone",
    "plain-equal-compute": "plain, grown to the FLOPs of ncp",
    "plain-equal-parameters": "plain, grown to the parameters of ncp",
    "plain-routes": "plain + routes",
    "concepts": "plain + concept stack",
    "concepts-routes": "plain + concept stack + routes",
    "ncp": "plain + concept stack + routes + NCP loss",
    "conceptlm": "plain + concept stack + NCP loss, in the style of ConceptLM",
    "plain-mtp": "plain + multi-token prediction",
    "ncp-mtp": "ncp + multi-token prediction",
    "olmo3-adamw": "OLMo-3 under AdamW: another optimiser, initialisation and Q/K norm",
}


@dataclass(frozen=True)
class Entry:
    #: The run's folder within the sweep's.
    folder: str
    #: Shared by the runs that differ in their seed alone.
    group: str
    rung: str | None = None
    #: In an IsoFLOP grid: the FLOPs that the run may spend, and the name shared by all sizes of its kind of model.
    budget: float | None = None
    family: str | None = None


def read_index(folder: Path) -> list[Entry]:
    """Empty for a folder that is not a sweep's."""
    path = folder / INDEX
    if not path.is_file():
        return []
    try:
        index = json.loads(path.read_bytes())
        require(index["version"] <= FORMAT_VERSION, f"{path} has format {index['version']}, newer than this release")
        return [Entry(**redact(entry)) for entry in index["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the index of a sweep: {error!r}") from None


def _acquire(lock: FolderLock) -> None:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            return lock.acquire()
        except Taken:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def add_to_index(folder: Path, entries: list[Entry]) -> None:
    """Add entries to the index. Earlier ones stay, so that a sweep can be run in parts, even at the same time."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write the sweep's folder: {error}") from None
    _acquire(lock := FolderLock(folder, "sweep"))
    try:
        merged = {entry.folder: redact(asdict(entry)) for entry in [*read_index(folder), *entries]}
        write_whole(folder / INDEX, json.dumps({"version": FORMAT_VERSION, "runs": list(merged.values())}, indent=1))
    finally:
        lock.release()
