"""The `data` section of a recipe."""

import glob
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ..errors import InputError
from .pairs.template import Template

RAW_DTYPES = ("uint16", "uint32", "uint64", "int32", "int64")
DATA_SET_PREFIX = "hf:"


@dataclass
class HeldOutConfig:
    #: Held-out shards as one source: files, folders, globs or addresses.
    paths: list[str] = field(default_factory=list)
    #: Held-out shards by name; the loss is reported for each name.
    sources: dict[str, list[str]] = field(default_factory=dict)
    #: An OLMo mix file that lists the held-out shards.
    mix: str | None = None
    #: The folder or address that this mix file's paths are under; `data.mix_base` if unset.
    mix_base: str | None = None
    #: What stands for `{TOKENIZER}` in this mix file; as for `data.mix` if unset.
    mix_tokenizer: str | None = None
    #: Held-out windows to evaluate on, shared evenly among the sources; 0 for none.
    windows: int = 256

    def check(self, key: str) -> None:
        if self.windows < 0:
            raise InputError(f"{key}.windows must be 0 or more, not {self.windows}")
        _check_selection(self, key)

    def located(self, locate: "Locate") -> "HeldOutConfig":
        return _located_selection(self, locate)

    @property
    def names_shards(self) -> bool:
        return bool(self.paths or self.sources or self.mix)


@dataclass
class PairsConfig:
    #: JSON Lines or Parquet files, folders or globs, or Hugging Face data sets written `hf:OWNER/NAME`.
    paths: list[str] = field(default_factory=list)
    #: The prompt, made from a row's fields, such as `"Question: {question}\nAnswer:"`. `{a.b}` looks inside a field.
    prompt: str = "{prompt}"
    #: The response, made in the same way. Only it and the EOS after it count in the next-token loss.
    response: str = "{response}"
    #: Files of pairs to hold out; if empty, up to one in twenty of `paths` are.
    held_out: list[str] = field(default_factory=list)
    #: The data set's subset; null means its default.
    subset: str | None = None
    #: The data set's split; null means `train`.
    split: str | None = None
    #: The data set's branch, tag or commit.
    revision: str | None = None
    #: Whether special tokens' strings in a row's fields are `tokens` or `text`; null refuses a row that has one.
    special_tokens: str | None = None

    def check(self, key: str) -> None:
        if self.special_tokens not in (None, "tokens", "text"):
            raise InputError(f"{key}.special_tokens must be tokens, text or null, not {self.special_tokens!r}")
        if not self.paths or not all(path.strip() for path in self.paths + self.held_out):
            raise InputError(f"{key}.paths is empty, or {key} holds an empty path")
        if (self.subset or self.split or self.revision) and not any(map(is_data_set, self.paths)):
            raise InputError(f"subset, split and revision in {key} need a data set, written hf:OWNER/NAME")
        if any(map(is_data_set, self.held_out)):
            raise InputError(f"{key}.held_out takes files, not data sets")
        for name in "prompt", "response":
            Template(getattr(self, name), f"{key}.{name}")

    def located(self, locate: "Locate") -> "PairsConfig":
        def place(path: str) -> str:
            if not is_data_set(path):
                return locate(path)
            return DATA_SET_PREFIX + path_or_name(path.removeprefix(DATA_SET_PREFIX), locate)

        return replace(self, paths=list(map(place, self.paths)), held_out=list(map(place, self.held_out)))


@dataclass
class DataConfig:
    #: Token shards as one source: files, folders, globs or addresses.
    paths: list[str] = field(default_factory=list)
    #: Shards by name, in place of `paths`: `{web: [shards/web], code: [shards/code]}`.
    sources: dict[str, list[str]] = field(default_factory=dict)
    #: An OLMo mix file (a path or an address), in place of `paths`; each label is a source.
    mix: str | None = None
    #: The folder or address that the mix file's paths are under; the mix file's own folder if unset.
    mix_base: str | None = None
    #: What stands for `{TOKENIZER}` in the mix file; `data.tokenizer` if unset.
    mix_tokenizer: str | None = None
    #: Prompt and response pairs by name, in place of shards.
    pairs: dict[str, PairsConfig] = field(default_factory=dict)
    #: Each source's share of the windows, on any scale; by size if empty.
    weights: dict[str, float] = field(default_factory=dict)
    #: Integer type of shards that record none; if unset, uint16 up to 65,536 ids and uint32 beyond.
    dtype: str | None = None
    #: Tokens in a window.
    seq_len: int = 2048
    #: Let a token see only [its own document](long-context.md#document-masks), and pack pairs where that is faster.
    mask_documents: bool = False
    #: The id that ends a document, for those masks; null takes it from the shards or their tokenizer.
    eos_id: int | None = None
    #: The tokenizer of shards made elsewhere: a tokenizer.json, its folder or a Hugging Face Hub name.
    tokenizer: str | None = None
    #: The held-out set; if it names no shards, the split of `ncp tokenize` or the ends of the shards.
    held_out: HeldOutConfig = field(default_factory=HeldOutConfig)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "DataConfig":
        """As a checkpoint's manifest has it."""
        pairs = {name: PairsConfig(**each) for name, each in values.get("pairs", {}).items()}
        return replace(cls(**values), held_out=HeldOutConfig(**values["held_out"]), pairs=pairs)

    def check(self) -> None:
        """Refuse impossible values. Reads nothing, so a recipe that names no shards yet passes."""
        if self.seq_len < 2:
            raise InputError(f"data.seq_len must be at least 2, not {self.seq_len}")
        if self.dtype is not None and self.dtype not in RAW_DTYPES:
            raise InputError(f"data.dtype must be one of {', '.join(RAW_DTYPES)}, not {self.dtype!r}")
        for name, weight in self.weights.items():
            if not 0 <= weight < math.inf:
                raise InputError(f"data.weights.{name} must be a number from 0 up, not {weight}")
        if self.weights and not any(self.weights.values()):
            raise InputError("data.weights are all 0")
        _check_selection(self, "data")
        self.held_out.check("data.held_out")
        if self.pairs and (self.paths or self.sources or self.mix or self.held_out.names_shards):
            raise InputError("data has both pairs and shards; keep one kind (adapt.general takes held-out shards)")
        for name, pairs in self.pairs.items():
            pairs.check(f"data.pairs.{name}")

    @property
    def has_remote_shards(self) -> bool:
        return is_remote(repr((self.paths, self.sources, self.mix, self.mix_base, self.held_out)))

    def located(self, locate: "Locate") -> "DataConfig":
        """A copy with each of its paths passed through `locate`."""
        return replace(
            _located_selection(self, locate),
            held_out=self.held_out.located(locate),
            pairs={name: pairs.located(locate) for name, pairs in self.pairs.items()},
            tokenizer=self.tokenizer and path_or_name(self.tokenizer, locate),
        )

    def absolute(self) -> "DataConfig":
        """A copy that means the same from any working directory."""
        return self.located(absolute_path)


Locate = Callable[[str], str]
Selection = TypeVar("Selection", DataConfig, HeldOutConfig)


def is_remote(path: str) -> bool:
    return "://" in path


def is_data_set(argument: str) -> bool:
    return argument.startswith(DATA_SET_PREFIX) and not is_remote(argument)


def absolute_path(path: str) -> str:
    path = path.removeprefix("file://")
    return path if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def path_or_name(text: str, locate: Locate) -> str:
    """What names nothing here stays as it is, since it may be a name on the Hub."""
    return path if os.path.exists(path := locate(text)) else text


def moved_with(old_run: str, new_run: str) -> Locate:
    """Finds what has moved together with a run folder, as in a project that was renamed or copied elsewhere."""

    def is_there(path: str) -> bool:
        return os.path.exists(path) or next(glob.iglob(path, recursive=True), None) is not None

    def locate(path: str) -> str:
        if not os.path.isabs(path) or is_there(path):
            return path
        beside = os.path.normpath(os.path.join(os.path.abspath(new_run), os.path.relpath(path, old_run)))
        return beside if is_there(beside) else path

    return locate


def _check_selection(selection: Selection, key: str) -> None:
    given = [f"{key}.{name}" for name in ("paths", "sources", "mix") if getattr(selection, name)]
    if len(given) > 1:
        hint = f" ({key}.mix=null unsets the mix file)" if selection.mix else ""
        raise InputError(f"{' and '.join(given)} each name the shards; keep one of them{hint}")
    if not all(path.strip() for path in selection.paths):
        raise InputError(f"{key}.paths holds an empty path")
    for name, paths in selection.sources.items():
        if not paths or not all(path.strip() for path in paths):
            raise InputError(f"{key}.sources.{name} is empty or holds an empty path")


def _located_selection(selection: Selection, locate: Locate) -> Selection:
    return replace(
        selection,
        paths=list(map(locate, selection.paths)),
        sources={name: list(map(locate, paths)) for name, paths in selection.sources.items()},
        mix=selection.mix and locate(selection.mix),
        mix_base=selection.mix_base and locate(selection.mix_base),
    )
