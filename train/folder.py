"""The run folder: its lock, its small files and its rows of metrics. Only the first rank writes these."""

import json
import math
import re
import socket
import time
import uuid
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import write_whole, writing
from ..locking import FolderLock, Taken
from ..model.storage.checkpoint import is_checkpoint

FORMAT_VERSION = 2
#: NFS can take a minute to show another node's new file.
VISIBLE_SECONDS = 90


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
        about = self.about()
        updated = (about or {"version": FORMAT_VERSION, "id": uuid.uuid4().hex[:16], "has_saved": False}) | facts
        if updated != about:
            write_whole(self._about, json.dumps(updated, indent=1) + "\n")

    def remote_facts(self) -> dict[str, Any] | None:
        """What an earlier start found out about remote shards. Without it, they are looked at again."""
        try:
            return json.loads(self._remote_facts.read_bytes())
        except (OSError, ValueError):
            return None

    def keep_remote_facts(self, facts: dict[str, Any]) -> None:
        if facts and facts != self.remote_facts():
            write_whole(self._remote_facts, json.dumps(facts))

    def rows(self) -> list[dict[str, Any]]:
        """Leaves out what a crash leaves behind: a last line without its end, and lines with unwritten blocks."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip() and b"\0" not in line]
        except ValueError as error:
            raise InputError(f"{self.metrics} has a line that is not JSON: {error}") from None

    def forget_after(self, step: int) -> None:
        """Drops the rows of steps that are about to be done again, and adds their number to `repeated_steps`."""
        rows = self.rows()
        if rows and rows[-1]["step"] > step:
            self.describe(repeated_steps=self.about().get("repeated_steps", 0) + rows[-1]["step"] - step)
        write_whole(self.metrics, "".join(json.dumps(row) + "\n" for row in rows if row["step"] <= step))

    def append(self, row: dict[str, Any]) -> None:
        with writing(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_finite(row)) + "\n")

    def add_to_row(self, bare: dict[str, Any], values: dict[str, float]) -> None:
        """To that of the step of `bare`, which stands in if the step has none."""
        rows = {bare["step"]: bare} | {row["step"]: row for row in self.rows()}
        rows[bare["step"]] = rows[bare["step"]] | _finite(values)
        write_whole(self.metrics, "".join(json.dumps(rows[step]) + "\n" for step in sorted(rows)))


def _finite(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, and strict readers refuse it."""
    return {key: value if math.isfinite(value) else None for key, value in row.items()}
