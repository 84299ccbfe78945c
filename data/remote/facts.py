"""What opening a corpus found out from remote hosts, kept so that a resume need not ask them again."""

import random
from collections.abc import Callable
from typing import Any

from ...errors import InputError
from ...redaction import redact
from ..config import is_remote
from ..prefetch import map_ahead
from ..shards.manifest import digest

#: Raise it when the form of an answer changes.
VERSION = 1
SHARDS_PROBED_AGAIN = 8


class RemoteFacts:
    def __init__(self, known: dict[str, Any] | None = None) -> None:
        self._known = known.get("answers", {}) if known and known.get("version") == VERSION else {}
        self._answers: dict[str, Any] = {}
        #: For each shard that was taken on trust, how to ask again, by the key of the answer.
        self._trusted: dict[str, dict[str, Callable[[], Any]]] = {}

    def recall(self, path: str, question: Any, ask: Callable[[], Any], is_shard: bool = False) -> Any:
        """`ask()`, unless `path` is remote and the answer is known. Question and answer are as JSON holds them."""
        if not is_remote(path):
            return ask()
        key = digest([path, question])
        if key in self._known and is_shard:
            self._trusted.setdefault(path, {})[key] = ask
        if key not in self._answers:
            self._answers[key] = self._known[key] if key in self._known else ask()
        return self._answers[key]

    def still_hold(self) -> bool:
        """Whether a random few of the shards that were taken on trust are as they were."""

        def is_same(probes: dict[str, Callable[[], Any]]) -> bool:
            try:
                return all(ask() == self._known[key] for key, ask in probes.items())
            except InputError:
                return False

        trusted = list(self._trusted.values())
        chosen = random.SystemRandom().sample(trusted, min(len(trusted), SHARDS_PROBED_AGAIN))
        return all(map_ahead(is_same, chosen, SHARDS_PROBED_AGAIN, SHARDS_PROBED_AGAIN))

    def to_dict(self) -> dict[str, Any]:
        """Return the answers to store. One that lists addresses with secrets is left out, and is asked for again."""
        answers = {key: answer for key, answer in sorted(self._answers.items()) if redact(answer) == answer}
        return {"version": VERSION, "answers": answers} if answers else {}
