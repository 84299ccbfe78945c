"""The run folder: its lock, its small files and its rows of metrics. Only the first rank writes these."""

import json
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import write_whole, writing
from ..locking import FolderLock, Taken
from ..model.storage.checkpoint import is_checkpoint
from ..redaction import redact
from ..yaml_files import read_yaml
from . import metrics_file

FORMAT_VERSION = 3
#: NFS can take a minute to show another node's new file.
VISIBLE_SECONDS = 90
#: The thread that writes checkpoints also updates run.json.
_describing = threading.Lock()


#: A folder with one of these, and no run.json, holds someone's work: a run would write over it, or hide behind it.
_TAKEN = re.compile(r"recipe\.yaml|metrics\.jsonl|base|(config|manifest|sweep|adaptation)\.json|checkpoint-\d+")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.recipe = self.path / "recipe.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints, self.code = self.path / "checkpoints", self.path / "code"
        self.hangs = self.path / "hangs"
        self._about, self._remote_facts = self.path / "run.json", self.path / "remote-shards.json"
        self.lock = FolderLock(self.path, "run")

    def claim(self, advice: str = "choose another run.dir") -> None:
        """Keeps other jobs out until `lock.release`, or the death of this process."""
        self.check_is_ours()
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire()
        except Taken as taken:
            raise InputError(f"{taken}; {advice}") from None

    def about(self) -> dict[str, Any]:
        """The format version, the run's id, whether it has ever saved, and what `describe` added."""
        try:
            about = json.loads(self._about.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except ValueError as error:
            raise InputError(f"cannot read {self._about}: {error}") from None
        if not (isinstance(about, dict) and about.keys() >= {"version", "id", "has_saved"}):
            raise InputError(f"{self._about} does not describe a run; choose another run.dir")
        if about["version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} has run format {about['version']}, newer than this release: upgrade")
        return about

    def check_is_ours(self) -> None:
        if self.path.is_file():
            raise InputError(f"run.dir ({self.path}) is a file, not a folder")
        if self.path.is_dir() and not self.about():
            taken = [path for path in self.path.iterdir() if _TAKEN.fullmatch(path.name)]
            taken += [path for path in self.checkpoints.glob("*") if not is_checkpoint(path)]
            for path in sorted(taken)[:1]:
                raise InputError(
                    f"{self.path} is not a run folder, and holds {path.relative_to(self.path)}; choose another run.dir"
                )

    def check_is_shared(self, run_id: str) -> None:
        """On a disk of its own, a node would save parts that no checkpoint has, or take sound ones for damaged."""
        deadline = time.monotonic() + VISIBLE_SECONDS
        while self.about().get("id") != run_id:
            if time.monotonic() > deadline:
                raise InputError(
                    f"{socket.gethostname()} does not see the run in {self.path}: "
                    "run.dir must be on a file system that all nodes share"
                )
            time.sleep(0.2)

    def describe(self, **facts: Any) -> None:
        with _describing:
            self._describe(facts)

    def _describe(self, facts: dict[str, Any]) -> None:
        about = self.about()
        updated = (about or {"version": FORMAT_VERSION, "id": _new_id(), "has_saved": False}) | redact(facts)
        if updated != about:
            write_whole(self._about, json.dumps(updated, indent=1) + "\n")

    def renew_id_if_copied(self) -> None:
        """Give a copy of a run an id of its own, so that the two do not log to one W&B run.

        Call it before the recipe is rewritten. A folder that was renamed keeps its inode, and one on a file system that
        numbers inodes per node keeps its path, so a folder is a copy only if both have changed.
        """
        about, inode = self.about(), self.path.stat().st_ino
        is_copy = False
        with suppress(InputError, OSError, KeyError, TypeError):  # A new run has no recipe yet.
            original = RunFolder(read_yaml(self.recipe)["run"]["dir"])
            if original.path.resolve() != self.path.resolve():
                # Format 2 recorded no inode, so a copy of such a run is known by its original still being there.
                is_copy = about["inode"] != inode if "inode" in about else original.about().get("id") == about["id"]
        self.describe(inode=inode, id=_new_id() if is_copy else about["id"])

    def write_recipe(self, text: str) -> None:
        write_whole(self.recipe, text)

    def remote_facts(self) -> dict[str, Any] | None:
        """What an earlier start found out about remote shards. Without it, they are looked at again."""
        try:
            return json.loads(self._remote_facts.read_bytes())
        except (OSError, ValueError):
            return None

    def keep_remote_facts(self, facts: dict[str, Any]) -> None:
        if facts and facts != self.remote_facts():
            write_whole(self._remote_facts, json.dumps(facts))

    def lines(self) -> Iterator[bytes]:
        """Yield the complete lines of metrics.jsonl, without parsing them."""
        return metrics_file.lines(self.metrics)

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        return (metrics_file.parse(self.metrics, line) for line in self.lines())

    def rows(self) -> list[dict[str, Any]]:
        return list(self.iter_rows())

    def last_row(self, having: bytes = b"") -> dict[str, Any]:
        """Return the last row whose line contains `having`, or an empty one. It reads from the end of the file."""
        line = next((line for _, line in metrics_file.lines_backwards(self.metrics) if having in line), None)
        return metrics_file.parse(self.metrics, line) if line else {}

    def forget_after(self, step: int) -> None:
        """Drop the rows of steps that are about to be done again, and add their number to `repeated_steps`."""
        if (repeated := self.last_row().get("step", 0) - step) > 0:
            self.count_repeated_steps(repeated)
        metrics_file.truncate_after(self.metrics, step)

    def count_repeated_steps(self, count: int) -> None:
        self.describe(repeated_steps=self.about().get("repeated_steps", 0) + count)

    def append(self, row: dict[str, Any]) -> None:
        metrics_file.append(self.metrics, row)

    def add_to_row(self, bare: dict[str, Any], values: dict[str, float]) -> dict[str, Any]:
        """Add values to the row of `bare`'s step without replacing any, and return it. `bare` stands in for no row."""
        return metrics_file.add_to_row(self.metrics, bare, values)


def _new_id() -> str:
    return uuid.uuid4().hex[:16]
