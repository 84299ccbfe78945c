"""All that a checkpoint says beside its tensors. docs/checkpoints.md describes each entry."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ...data.consumed import Consumed
from ...redaction import redact_settings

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
    #: What the ancestors of that run had read, on which its held-out set depends.
    inherited: Consumed | None = None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "BaseLosses":
        inherited = values.get("inherited")
        return replace(cls(**values), inherited=Consumed.from_dict(inherited) if inherited else None)


@dataclass(frozen=True)
class Stage:
    """One run among a model's ancestors, up to the checkpoint that the next one started from."""

    kind: str
    steps: int
    #: Version 1 did not count them.
    tokens: int | None
    seq_len: int
    #: Whether its steps and tokens count on from those of the stage before, as with `train.init_with=progress`.
    counts_on: bool


@dataclass(frozen=True)
class Lineage:
    """All that a run needs to know of its ancestors."""

    #: The model made elsewhere that the first stage started from: its name on the Hub, or that of its folder.
    base_model: str | None = None
    #: The entries of that model's card that state its licence.
    licence: dict[str, str] = field(default_factory=dict)
    stages: tuple[Stage, ...] = ()
    consumed: Consumed = field(default_factory=Consumed)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Lineage":
        stages = tuple(Stage(**each) for each in values["stages"])
        return replace(cls(**values), stages=stages, consumed=Consumed.from_dict(values["consumed"]))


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
    #: The context length of its parent. Training on shorter rows does not take it away.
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
    #: What the run inherited at its start. It is None in a run that began before version 3, and keeps its data order.
    lineage: Lineage | None = None
    #: What the run and its ancestors have read up to this step. It is None before version 3.
    consumed: Consumed | None = None
    #: Each whole tensor's shape, by kind and name, and each file's `bytes` and `sha256`.
    shapes: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    version: int = FORMAT_VERSION
    sha256: str = ""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Manifest":
        readers: dict[str, Any] = {"base": Base, "masked": Masked, "history": History.read}
        parts: dict[str, Any] = {key: read(**values[key]) for key, read in readers.items() if values.get(key)}
        nested: dict[str, Any] = {"before": BaseLosses, "lineage": Lineage, "consumed": Consumed}
        parts |= {key: kind.from_dict(values[key]) for key, kind in nested.items() if values.get(key)}
        return cls(**values | parts)

    def to_json(self) -> str:
        values = redact_settings(asdict(self))
        return json.dumps(values | {"sha256": manifest_digest(values)})


def manifest_digest(values: dict[str, Any]) -> str:
    content = {key: value for key, value in values.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
