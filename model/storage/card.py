"""An export's README.md: what the model is, how it was trained, and how to load it. It names no local path."""

import json
import math
import os
import re
from contextlib import suppress

from ..config import ModelConfig
from ..cost import parameter_count
from . import ncp_olmo3, ncp_pretrain
from .checkpoint import Checkpoint, run_of
from .hub import is_hub_model
from .loading import StoredModel, context_length


def _held_out_loss(stored: Checkpoint) -> float | None:
    with suppress(OSError), (run_of(stored.path) / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # a line that a crash cut short
                if (row := json.loads(line))["step"] == stored.step and row.get("val/ntp") is not None:
                    return row["val/ntp"]
    return None


def _hub_parent(stored: StoredModel) -> str | None:
    source = stored.manifest.recipe["train"]["init_from"] if isinstance(stored, Checkpoint) else None
    name = source.partition("@")[0] if source and not os.path.isabs(source) and is_hub_model(source) else ""
    return name if re.fullmatch(r"[\w.-]+/[\w.-]+", name) else None


def _architecture(config: ModelConfig, context: int) -> dict[str, str]:
    layers, concepts = str(config.decoder_layers), "none"
    if config.has_concepts:
        layers = f"{config.encoder_layers} encoder, {config.concept_layers} concept and {layers} decoder"
        concepts = f"one for each {config.chunk} tokens, in {config.segments} segments of {config.codes} codes"
    return {
        "Parameters": f"{parameter_count(config):,}",
        "Layers": f"{layers}, of width {config.width:,}",
        "Concepts": concepts,
        "Routes": config.routes,
        "Vocabulary": f"{config.vocab:,}",
        "Context": f"{context:,} tokens",
    }


def _training(stored: Checkpoint) -> dict[str, str]:
    recipe, tokens = stored.manifest.recipe, stored.manifest.tokens
    train, optim, method = recipe["train"], recipe["optim"], recipe.get("adapt", {}).get("method")
    start = f"`{parent}`" if (parent := _hub_parent(stored)) else "another model" if train["init_from"] else "scratch"
    rows = {
        "Trained from": start + (f", by `{method}` adaptation" if method else ", with a graft" * stored.config.grafted),
        "Steps": f"{stored.step:,} of {train['steps']:,}" + (f", on {tokens:,} tokens" if tokens else ""),
        "Batch": f"{train['batch_size']:,} sequences of up to {recipe['data']['seq_len']:,} tokens",
        "Optimiser": f"{optim['name']}, with a peak learning rate of {optim['lr']:g}",
    }
    if (loss := _held_out_loss(stored)) is not None:
        rows["Held-out loss"] = f"{loss:.4f} nats a token (perplexity {math.exp(min(loss, 99)):,.2f})"
    return rows


def model_card(stored: StoredModel, config: ModelConfig, model_type: str, has_tokenizer: bool) -> str:
    rows = _architecture(config, context_length(stored)) | (_training(stored) if isinstance(stored, Checkpoint) else {})
    kind = "A Next Concept Prediction model (arXiv 2609.10715)" if config.has_concepts else "A transformer"
    trust = ", trust_remote_code=True" * (model_type in (ncp_olmo3.MODEL_TYPE, ncp_pretrain.MODEL_TYPE))
    lines = [
        *("---", "library_name: transformers", "pipeline_tag: text-generation"),
        *([f"base_model: {parent}"] if (parent := _hub_parent(stored)) else []),
        *("---", "", "# Model card", "", f"{kind} for text, exported by ncp-pretrain as `{model_type}`.", ""),
        *("| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items()), "", "```python"),
        *["import ncp.model.hf  # its parts, in part-*.py, need ncp-pretrain"] * bool(config.parts),
        *("from transformers import AutoModelForCausalLM" + ", AutoTokenizer" * has_tokenizer, ""),
        f'model = AutoModelForCausalLM.from_pretrained("THIS_FOLDER"{trust})',
        *[f'tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER"{trust})'] * has_tokenizer,
        "```",
    ]
    return "\n".join(lines) + "\n"
