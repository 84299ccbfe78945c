"""Model folders: a config.json beside safetensors files, possibly several with an index."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...data.tokenize.tokenizer import Tokenizer
from ...errors import InputError
from ...settings import require
from ..config import ModelConfig
from ..user_code import trust
from ..weights import parameter_shapes
from . import ncp_olmo3, ncp_pretrain
from .families import FAMILIES
from .stored_config import INERT_FIELDS, check_switches, fields_in_use, read_json, refuse

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
ADAPTER = "adapter_config.json"
PREFIX, EMBEDDING, HEAD = "model.", "embed_tokens.weight", "lm_head.weight"


class Format(Protocol):
    """A module or an object that reads and writes one `model_type`."""

    @property
    def MODEL_TYPE(self) -> str: ...

    @property
    def FIELDS(self) -> frozenset[str]:
        """The fields of `ModelConfig` that the format expresses, or whose values `fits` checks."""

    def fits(self, config: ModelConfig) -> bool: ...

    def read_config(self, stored: Mapping[str, Any]) -> ModelConfig: ...

    def write_config(self, config: ModelConfig, context: int) -> dict[str, Any]: ...

    def stored_tensors(self, name: str, shape: tuple[int, ...], config: ModelConfig) -> dict[str, tuple[int, ...]]: ...


#: A model is exported in the first that fits it, and otherwise in our own, which stores every field.
FORMATS: tuple[Format, ...] = (ncp_olmo3, *FAMILIES, ncp_pretrain)


def format_of(stored: Mapping[str, Any]) -> Format:
    check_switches(stored, dict.fromkeys(["quantization_config", "transformers_weights", "configuration_files"]))
    for each in FORMATS:
        if stored.get("model_type") == each.MODEL_TYPE:
            return each
    raise refuse("model_type", stored.get("model_type"), "one of " + ", ".join(each.MODEL_TYPE for each in FORMATS))


def format_for(config: ModelConfig, tokenizer: Tokenizer | None) -> Format:
    in_use = set(fields_in_use(config)) - INERT_FIELDS
    fitting = [each for each in FORMATS if in_use <= each.FIELDS and each.fits(config)] or [ncp_pretrain]
    would_misread = fitting[0].MODEL_TYPE == "qwen2" and tokenizer is not None and not tokenizer.splits_as_qwen
    own = (each for each in fitting if config.export_type == each.MODEL_TYPE)
    return next(own, ncp_pretrain if would_misread else fitting[0])


def weight_files(folder: Path) -> list[str]:
    """Return the files that transformers would load: it prefers a single file to an index of shards."""
    if (folder / SINGLE).is_file() or not (folder / INDEX).exists():
        return [SINGLE]
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(map(_is_weight_file, places.values())):
        raise InputError(f"the weight_map of {folder / INDEX} must give each tensor a .safetensors file in that folder")
    return sorted(set(places.values()))


def _is_weight_file(name: Any) -> bool:
    return (
        str(name).endswith(".safetensors") and not Path(str(name)).is_absolute() and ".." not in Path(str(name)).parts
    )


def refuse_adapter(folder: Path) -> None:
    """Refuse a folder with a peft adapter, which transformers would apply and we would not."""
    require(
        not (folder / ADAPTER).exists(),
        f"{folder} holds a peft adapter ({ADAPTER}), which is not implemented. Merge it with peft's "
        "merge_and_unload() and save the result in a new folder, or remove the adapter's files to use its base",
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


class ModelFolder:
    """Checks every tensor's name and shape on opening, and reads only the rows asked for."""

    def __init__(self, path: Path, trust_code: bool = False, with_weights: bool = True) -> None:
        self.path = path
        refuse_adapter(path)
        stored = read_json(path / CONFIG)
        layout = format_of(stored)
        self.config = layout.read_config(stored)
        if trust_code:
            trust(self.config, path)
        self.tokenizer = str(path / "tokenizer.json") if (path / "tokenizer.json").exists() else None
        self._parts = {
            name: {
                part.removeprefix(PREFIX): size
                for part, size in layout.stored_tensors(name, shape, self.config).items()
            }
            for name, shape in parameter_shapes(self.config).items()
        }
        self._places: dict[str, tuple[Path, str]] = {}
        if with_weights:
            self._check(self._without_copies(self._scan()))

    def _scan(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for file in (self.path / name for name in weight_files(self.path)):
            try:
                with safe_open(file, "pt") as tensors:
                    for key in tensors.keys():  # noqa: SIM118
                        name = key.removeprefix(PREFIX)
                        if name in shapes:
                            raise InputError(f"{self.path} holds the tensor {name} twice")
                        self._places[name], shapes[name] = (
                            (file, key),
                            tuple(tensors.get_slice(key).get_shape()),
                        )
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {file}: {error}") from None
        return shapes

    def _without_copies(self, found: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Some folders also hold what follows from the rest: the rotary frequencies, or a tied head."""
        found = {name: shape for name, shape in found.items() if not name.endswith("rotary_emb.inv_freq")}
        if self.config.tie_embeddings and HEAD in found:
            found.setdefault(EMBEDDING, found.pop(HEAD))
            self._places.setdefault(EMBEDDING, self._places[HEAD])
            if self._places[HEAD] != self._places[EMBEDDING] and not self._read(HEAD).equal(self._read(EMBEDDING)):
                raise refuse("tie_word_embeddings", True, f"false, as {HEAD} in {self.path} is not the embedding")
        return found

    def _check(self, found: dict[str, tuple[int, ...]]) -> None:
        wanted = {name: shape for parts in self._parts.values() for name, shape in parts.items()}
        if missing := sorted(wanted.keys() - found.keys()):
            raise InputError(f"{self.path} lacks the tensors {_listed(missing)}")
        if extra := sorted(found.keys() - wanted.keys()):
            raise InputError(f"{self.path} has tensors that its config has no place for: {_listed(extra)}")
        for name, shape in wanted.items():
            if found[name] != shape:
                raise InputError(f"{name} in {self.path} has shape {list(found[name])}, not {list(shape)}")

    def _read(self, stored: str, rows: slice | None = None) -> Tensor:
        file, key = self._places[stored]
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(key) if rows is None else tensors.get_slice(key)[rows]

    @property
    def widest_dtype(self) -> torch.dtype:
        """The type that holds every parameter without rounding."""
        tensors = (part for parts in self._parts.values() for part in parts.items())
        return reduce(
            torch.promote_types, (self._read(name, slice(0, 1) if shape else None).dtype for name, shape in tensors)
        )

    def holds(self, name: str) -> bool:
        return name in self._parts

    def rows(self, name: str, shape: Sequence[int], start: int, stop: int) -> Tensor:
        parts = self._parts[name]
        if list(parts.values()) == [tuple(shape)]:
            # A rank may hold no rows, and safetensors refuses a slice that starts at the end.
            return self._read(next(iter(parts)), slice(start, stop) if start < stop else slice(0, 1))[: stop - start]
        return torch.stack([self._read(part) for part in parts]).view(*shape)[start:stop]
