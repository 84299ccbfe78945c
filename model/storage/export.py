"""Writes a model folder, in the first format whose readers compute the model's architecture."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...data.tokenize.tokenizer import GENERATION_FILE, Tokenizer
from ...errors import InputError
from ...files import write_files
from ...redaction import redact, redact_settings
from ..config import ModelConfig
from ..user_code import code_files
from ..weights import Weights, parameter_shapes
from . import ncp_olmo3, ncp_pretrain
from .card import model_card
from .folder import CONFIG, INDEX, Format, ModelFolder, format_for
from .lineage import Reconstruct, unknown_sources, write_lineage
from .loading import context_length, dtype_of, open_model, verify_weights
from .staging import filling
from .stored_config import MODELLING, read_json
from .tokenizer import model_tokenizer

SHARD_BYTES = 2 << 30
#: Tells the modelling file how to read an export in the released format.
RENAMING = "as_ncp_pretrain.json"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class Exported(NamedTuple):
    model_type: str
    dtype: str
    bytes: int
    has_tokenizer: bool


def export_model(
    name: str | Path,
    out: str | Path,
    precision: str | None = None,
    tokenizer: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    trust_code: bool = False,
    reconstruct: Reconstruct = unknown_sources,
) -> Exported:
    """Write a model into `out`, which must be a new or empty folder. By default each tensor keeps its type.

    `reconstruct` works out what a run from before version 3 has read.
    """
    out = Path(out).expanduser().resolve()
    dtype = dtype_of(precision) if precision else None
    stored = open_model(name, trust_code)
    loaded = model_tokenizer(stored, tokenizer) if tokenizer or stored.tokenizer else None
    ids = loaded.token_ids() if loaded else read_json(stored.path / CONFIG) if isinstance(stored, ModelFolder) else {}
    config, context = stored.config, context_length(stored)
    try:
        with filling(out, last=CONFIG) as folder:
            verify_weights(stored)
            exported = write_folder(folder, config, stored, context, ids, dtype, shard_bytes, loaded)
            if isinstance(stored, ModelFolder) and (stored.path / GENERATION_FILE).exists():
                _keep_generation_settings(stored.path / GENERATION_FILE, folder / GENERATION_FILE)
            write_lineage(folder, stored, reconstruct)
            card = model_card(stored, _exported(config), exported.model_type, exported.has_tokenizer)
            (folder / "README.md").write_text(redact(card), encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write {out}: {error}") from None
    return exported


def _keep_generation_settings(source: Path, written: Path) -> None:
    """Add the settings of a folder's generation config that its tokenizer does not carry, such as `num_beams`."""
    settings = {key: value for key, value in read_json(source).items() if key != "_from_model_config"}
    _write_json(written, settings | (read_json(written) if written.exists() else {}))


def _exported(config: ModelConfig) -> ModelConfig:
    """Without what only training uses."""
    return replace(config.without_added_losses(), mtp=False)


def write_folder(
    folder: Path,
    config: ModelConfig,
    weights: Weights,
    context: int,
    token_ids: dict[str, Any],
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    tokenizer: Tokenizer | None = None,
) -> Exported:
    """Writes the config, the weights, any tokenizer, and the code that transformers needs for them."""
    config = _exported(config)
    layout = format_for(config, tokenizer)
    write_files(folder, code_files(config) | (tokenizer.files() if tokenizer else {}))
    sizes = _write_shards(folder, _tensors(layout, config, weights, dtype), shard_bytes)
    # transformers converts every tensor to the config's type, so that type must hold them all without rounding.
    kind = str(reduce(torch.promote_types, sizes)).removeprefix("torch.")
    # Left out, these would be given the ids of another tokenizer by transformers.
    ids = {key: token_ids.get(key) for key in TOKEN_IDS}
    common = ids | {"dtype": kind}
    _write_json(folder / CONFIG, (written := layout.write_config(config, context)) | common)
    if "auto_map" in written:
        shutil.copyfile(Path(__file__).with_name(f"{MODELLING}.py"), folder / f"{MODELLING}.py")
    if layout is ncp_olmo3:
        shapes = parameter_shapes(config).items()
        tensors = {name: [shape, list(layout.stored_tensors(name, shape, config))] for name, shape in shapes}
        _write_json(
            folder / RENAMING, {"config": ncp_pretrain.write_config(config, context) | common, "tensors": tensors}
        )
    return Exported(layout.MODEL_TYPE, kind, sizes.total(), has_tokenizer=tokenizer is not None)


def _tensors(
    layout: Format, config: ModelConfig, weights: Weights, dtype: torch.dtype | None
) -> Iterator[tuple[str, Tensor]]:
    for name, shape in parameter_shapes(config).items():
        whole = weights.rows(name, shape, 0, shape[0])
        parts = layout.stored_tensors(name, shape, config)
        for (stored, size), part in zip(parts.items(), whole.chunk(len(parts)), strict=True):
            # safetensors refuses tensors that share memory.
            yield stored, part.reshape(size).to("cpu", dtype, copy=len(parts) > 1).contiguous()


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> Counter[torch.dtype]:
    """Returns the bytes of each type. There is always an index, which the authors' weight audit needs."""
    contents: list[list[str]] = []
    held: dict[str, Tensor] = {}
    sizes = Counter[torch.dtype]()

    def flush() -> None:
        save_file(held, folder / f"model-{len(contents)}.partial", {"format": "pt"})
        contents.append(list(held))
        held.clear()

    room = shard_bytes
    for name, tensor in tensors:
        if held and tensor.nbytes > room:
            flush()
            room = shard_bytes
        held[name], room = tensor, room - tensor.nbytes
        sizes[tensor.dtype] += tensor.nbytes
    flush()
    files = [f"model-{number:05d}-of-{len(contents):05d}.safetensors" for number in range(1, len(contents) + 1)]
    places = {name: file for file, names in zip(files, contents, strict=True) for name in names}
    _write_json(folder / INDEX, {"metadata": {"total_size": sizes.total()}, "weight_map": places})
    for number, file in enumerate(files):
        # safetensors leaves its files readable by their owner alone.
        shutil.copymode(folder / INDEX, (folder / f"model-{number}.partial").replace(folder / file))
    return sizes


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(redact_settings(content), indent=2) + "\n", encoding="utf-8")
