"""Finds and loads whatever a user names as a model."""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError

from ...errors import InputError
from ...settings import one_of, require
from ..network import LanguageModel
from ..user_code import trust
from ..weights import build_empty, fill
from .adapted import Adapted, is_adapted
from .base import BASE_FOLDER, places_of, weights_digest
from .checkpoint import MANIFEST, Checkpoint, checkpoints_in, run_of
from .folder import ADAPTER, CONFIG, ModelFolder
from .hub import download_model, is_hub_model
from .stored_config import number, read_json

#: Each has `path`, `config`, `tokenizer` (a file, a Hub name or None) and `rows`.
StoredModel = ModelFolder | Checkpoint


def open_model(name: str | Path, trust_code: bool = False) -> StoredModel:
    """Opens a model folder, a checkpoint, a run's newest checkpoint or a Hub name, without reading its weights.

    Only a string can be a Hub name. The result's `path` opens the same model again without the network. An opened
    checkpoint stays readable after its run has pruned it.
    """
    if isinstance(name, str) and is_hub_model(name):
        return ModelFolder(download_model(name, trust_code), trust_code)
    path = Path(name).expanduser()
    if (path / CONFIG).is_file() or (path / ADAPTER).is_file():
        return ModelFolder(path, trust_code)
    if (path / MANIFEST).is_file() or (path.parent.name == "checkpoints" and path.is_dir()):
        return _open_checkpoint(path, trust_code)
    if checkpoints_in(path / "checkpoints"):
        return open_newest(path, partial(_open_checkpoint, trust_code=trust_code))
    if path.is_dir():
        raise InputError(f"{path} holds no model: it has no {CONFIG}, {MANIFEST} or checkpoints")
    raise InputError(f"there is no model folder, checkpoint or run at {path}")


def open_newest(run: Path, opener: Callable[[Path], Checkpoint]) -> Checkpoint:
    """Open a run's newest checkpoint. If the running job prunes it meanwhile, open the one that replaced it."""
    while saved := checkpoints_in(run / "checkpoints"):
        path = saved[max(saved)]
        try:
            return opener(path)
        except InputError:
            if os.path.lexists(path):
                raise
    raise InputError(f"{run} has no checkpoints")


@cache
def _described_on_hub(name: str) -> ModelFolder:
    return ModelFolder(download_model(name, with_weights=False), with_weights=False)


def peek_at_model(name: str, trust_code: bool = False) -> StoredModel:
    """For its architecture alone: of a model on the Hub, only the config is fetched."""
    return _described_on_hub(name) if is_hub_model(name) and not trust_code else open_model(name, trust_code)


def _open_checkpoint(path: Path, trust_code: bool) -> Checkpoint:
    stored = Checkpoint(path)
    if stored.manifest.recipe.get("draft", {}).get("layers"):
        raise InputError(f"{path} holds a drafter, not a model: it is used by ncp generate ITS_TARGET --draft {path}")
    if trust_code:
        trust(stored.config, path)
    stored = Adapted(path, open_base) if is_adapted(stored) else stored
    stored.hold()
    return stored


def open_base(stored: Checkpoint, instead: str | Path | None = None) -> StoredModel:
    """The model that a checkpoint's run built on, at `instead` or where the run knew it. Reads all its weights."""
    base, run = stored.manifest.base, run_of(stored.path)
    assert base is not None
    faults = []
    chain = (stored.descendants if isinstance(stored, Adapted) else frozenset()) | {stored.manifest.sha256}
    for place in places_of(base, run) if instead is None else [instead]:
        same_step = Path(place, "checkpoints", Path(base.path).name)  # a run may have gone on since
        try:
            found = open_model(same_step if same_step.is_dir() else place)
            if isinstance(found, Adapted):
                # A new run may have taken a deleted ancestor's path, and may itself be built on `stored`.
                require(found.manifest.sha256 not in chain, f"{found.path} is not its ancestor")
                found.descendants = chain
            if weights_digest(found.config, found) == base.digest:
                return found
            faults.append(f"{found.path} has other weights")
        except (InputError, OSError, SafetensorError) as error:
            faults.append(str(error))
    advice = "" if instead else f". If it has moved, link to it: ln -s NEW_PLACE {run / BASE_FOLDER}"
    raise InputError(
        f"{stored.path} needs the base model that it was trained on ({base.hub_name or base.path}, "
        f"weights {base.digest[:12]}), but {'; '.join(faults) or 'that is no longer there'}{advice}"
    )


def verify_weights(stored: StoredModel) -> None:
    """Reads the weights against their checksums, which only checkpoints have."""
    if isinstance(stored, Checkpoint):
        stored.verify(stored.files(with_optimizer=False))
    if isinstance(stored, Adapted):
        stored.base()


def context_length(stored: StoredModel) -> int:
    """The length of sequence that the model is meant for: what a folder states, or a run's longest so far."""
    if isinstance(stored, Checkpoint):
        manifest = stored.manifest
        inherited = (each.context for each in (manifest.base, manifest.history) if each)
        return max(manifest.recipe["data"]["seq_len"], 0, *inherited)
    config = read_json(stored.path / CONFIG)
    return number(config, "max_sequence_length" if "max_sequence_length" in config else "max_position_embeddings", int)


def build_model(
    stored: StoredModel, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> LanguageModel:
    """One tensor at a time goes to the device, so the host never holds the whole model as well."""
    model = build_empty(stored.config).to(dtype).to_empty(device=device)
    fill(model, stored)
    return model.eval()


def load_model(
    name: str | Path, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, trust_code: bool = False
) -> LanguageModel:
    """`trust_code` runs the code that a model with parts of its own brings with it."""
    stored = open_model(name, trust_code)
    verify_weights(stored)
    return build_model(stored, device, dtype)


def dtype_of(precision: str) -> torch.dtype:
    one_of("the precision", precision, "bf16", "float32")
    return torch.bfloat16 if precision == "bf16" else torch.float32


def placement(device: torch.device | str | None, precision: str | None) -> tuple[torch.device, torch.dtype]:
    """Where to run a model, and in which type: by default bf16 on a GPU that has it, or else float32."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return device, dtype_of(precision or ("bf16" if has_bf16 else "float32"))
