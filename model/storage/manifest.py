"""All that a checkpoint says beside its tensors. docs/checkpoints.md describes each entry."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Base:
    """The model that a run builds on and does not save. The digest decides; the rest only says where to look."""

    digest: str
    #: Of a checkpoint or a model folder. Never of a run, whose newest checkpoint moves on.
    path: str = ""
    #: The same from the run folder, for when the two move together.
    relative_path: str = ""
    #: `owner/name@commit`, if it came from the Hub.
    hub_name: str | None = None
    #: The length of sequence that it is meant for, which training on short rows does not take from it.
    context: int = 0


@dataclass
class BaseLosses:
    """How the base of an adaptation did, to measure gains and forgetting against."""

    #: The `data` section that the base was pretrained on, if it came from a run, and the digest of what it held out.
    data: dict[str, Any] | None = None
    held_out: str | None = None
    #: The base's next-token losses under their names in the metrics, for each held-out set by its digest.
    losses: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Cost:
    """What training has cost."""

    tokens: float = 0
    flops: float = 0
    seconds: float = 0
    #: The model that it counts from, if that one's own cost is not known, and what identifies that model.
    since: str | None = None
    since_digest: str | None = None

    def plus(self, tokens: float, flops_per_token: float, seconds: float) -> "Cost":
        flops = self.flops + tokens * flops_per_token
        return replace(self, tokens=self.tokens + tokens, flops=flops, seconds=self.seconds + seconds)


@dataclass(frozen=True)
class Change:
    """A setting that has had another value since `step` was done."""

    step: int
    key: str
    before: Any
    after: Any


@dataclass(frozen=True)
class Rewarm:
    """After `step`, the learning rate climbs over `steps` from this share of the schedule's to all of it."""

    step: int
    steps: int
    share: float


@dataclass(frozen=True)
class History:
    """What a run has been through that its recipe does not say."""

    #: Added to the run's own counts of tokens and seconds, this gives all that its weights have cost.
    inherited: Cost = Cost()
    #: What identifies the model that it branched from: a checkpoint's `sha256`, or a digest of a folder's weights.
    parent: str | None = None
    changes: tuple[Change, ...] = ()
    rewarm: Rewarm | None = None
    #: Each kind of job that has trained these weights, such as "8 x NVIDIA H100".
    hardware: tuple[str, ...] = ()
    #: That of the model folder which it descends from. Training on shorter rows does not take it away.
    context: int = 0

    @classmethod
    def read(cls, inherited: Any, parent: Any, changes: Any, rewarm: Any, hardware: Any, context: int = 0) -> "History":
        """From what JSON holds of it."""
        changes = tuple(Change(**each) for each in changes)
        return cls(Cost(**inherited), parent, changes, rewarm and Rewarm(**rewarm), tuple(hardware), context)

    def on(self, hardware: str) -> "History":
        return replace(self, hardware=tuple(sorted({*self.hardware, hardware})))


@dataclass(frozen=True)
class Masked:
    """What document masks have taken from a run's counts."""

    #: The tokens of each source that padding has displaced.
    displaced: dict[str, int] = field(default_factory=dict)
    #: The attention that was not computed, in tokens' worth of work.
    spared: float = 0


@dataclass(frozen=True)
class Manifest:
    step: int
    #: The number of parts that each tensor's rows are split into.
    shards: int
    #: Every section of the recipe but `launch`.
    recipe: dict[str, Any]
    #: What decides the order of the data, and where this step's batch starts in it.
    data: dict[str, str]
    position: int
    seconds: float
    optimizer: dict[str, Any]
    #: The tokenizer's name on the Hub, if its files are not here.
    tokenizer: str | None = None
    #: By the kind of device. Where none was recorded, `auto` meant float32 on a CPU.
    precision: dict[str, str] = field(default_factory=lambda: {"cpu": "float32"})
    #: Whether its blocks were compiled. Before version 3, a CPU compiled them only if the recipe said so.
    compiled: bool = False
    base: Base | None = None
    before: BaseLosses | None = None
    #: In a graft, the parameters that a block of the user's has added to the base's layers.
    added_to_base: list[str] = field(default_factory=list)
    masked: Masked | None = None
    #: These four are None in version 1. `held_out` is the digest of the held-out set.
    tokens: int | None = None
    flops_per_token: float | None = None
    held_out: str | None = None
    history: History | None = None
    #: Each whole tensor's shape, by kind and name, and each file's `bytes` and `sha256`.
    shapes: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    version: int = FORMAT_VERSION
    sha256: str = ""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Manifest":
        readers: dict[str, Any] = {"base": Base, "before": BaseLosses, "masked": Masked, "history": History.read}
        parts: dict[str, Any] = {key: read(**values[key]) for key, read in readers.items() if values.get(key)}
        return cls(**values | parts)

    def to_json(self) -> str:
        values = asdict(self)
        return json.dumps(values | {"sha256": manifest_digest(values)})


def manifest_digest(values: dict[str, Any]) -> str:
    content = {key: value for key, value in values.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
