"""An export's README.md: what the model is, how it was trained, and how to load it. It names no local path."""

import json
import math
import re
from contextlib import suppress

import yaml

from ..config import ModelConfig
from ..cost import parameter_count
from . import ncp_olmo3, ncp_pretrain
from .checkpoint import Checkpoint, run_of
from .lineage import lineage_of
from .loading import StoredModel, context_length
from .manifest import Lineage, Stage

YARN_NOTE = (
    "This model uses YaRN. Load it with transformers 4.57, or with 5.13 or newer: versions 5.0 to 5.12 may load it "
    "without an error and compute wrong logits."
)


def _held_out_loss(stored: Checkpoint) -> float | None:
    with suppress(OSError), (run_of(stored.path) / "metrics.jsonl").open("rb") as lines:
        for line in filter(lambda line: b"val/ntp" in line, lines):
            with suppress(ValueError):  # a line that a crash cut short
                if (row := json.loads(line))["step"] == stored.step and row.get("val/ntp") is not None:
                    return row["val/ntp"]
    return None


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


def _origin(lineage: Lineage) -> dict[str, str]:
    rows = {}
    if lineage.stages:
        unnamed = "scratch" if lineage.stages[0].kind == "pretraining" else "another model"
        rows["Trained from"] = f"`{_plain(lineage.base_model)}`" if lineage.base_model else unnamed
    if licence := lineage.licence.get("license_name") or lineage.licence.get("license"):
        rows["Licence of the base"] = _plain(licence)
    return rows


def _stage_table(stages: tuple[Stage, ...]) -> list[str]:
    if len(stages) == 1 and stages[0].kind == "pretraining":
        return []
    lines = []
    for number, (previous, stage) in enumerate(zip((None, *stages), stages, strict=False), 1):
        steps, tokens = stage.steps, stage.tokens
        if previous and stage.counts_on:
            steps, tokens = steps - previous.steps, tokens and previous.tokens and tokens - previous.tokens
        counted = f"{tokens:,}" if tokens else "not recorded"
        lines.append(f"| {number} | {_plain(stage.kind)} | {steps:,} | {counted} | {stage.seq_len:,} |")
    return lines and ["| Stage | Kind | Steps | Tokens | Sequence length |", "|---|---|---|---|---|", *lines, ""]


def _plain(name: str) -> str:
    """Remove what Markdown or HTML would interpret, since a name may come from someone else's folder."""
    return re.sub(r"[^\w ./+-]", "", name)


def _training(stored: Checkpoint) -> dict[str, str]:
    recipe, tokens = stored.manifest.recipe, stored.manifest.tokens
    train, optim = recipe["train"], recipe["optim"]
    rows = {
        "Steps": f"{stored.step:,} of {train['steps']:,}" + (f", on {tokens:,} tokens" if tokens else ""),
        "Batch": f"{train['batch_size']:,} sequences of up to {recipe['data']['seq_len']:,} tokens",
        "Optimiser": f"{optim['name']}, with a peak learning rate of {optim['lr']:g}",
    }
    if (loss := _held_out_loss(stored)) is not None:
        rows["Held-out loss"] = f"{loss:.4f} nats a token (perplexity {math.exp(min(loss, 99)):,.2f})"
    return rows


def model_card(stored: StoredModel, config: ModelConfig, model_type: str, has_tokenizer: bool) -> str:
    lineage = lineage_of(stored)
    rows = _architecture(config, context_length(stored)) | _origin(lineage)
    if isinstance(stored, Checkpoint):
        prefix = "Last stage: " if len(lineage.stages) > 1 else ""
        rows |= {prefix + name: value for name, value in _training(stored).items()}
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation"} | lineage.licence
    if lineage.base_model and "/" in lineage.base_model:  # The Hub accepts only its own names here.
        metadata["base_model"] = lineage.base_model
    kind = "A Next Concept Prediction model (arXiv 2609.10715)" if config.has_concepts else "A transformer"
    trust = ", trust_remote_code=True" * (model_type in (ncp_olmo3.MODEL_TYPE, ncp_pretrain.MODEL_TYPE))
    lines = [
        *("---", yaml.safe_dump(metadata, sort_keys=False).rstrip()),
        *("---", "", "# Model card", "", f"{kind} for text, exported by ncp-pretrain as `{model_type}`.", ""),
        *("| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items()), ""),
        *_stage_table(lineage.stages),
        "```python",
        *["import ncp.model.hf  # its parts, in part-*.py, need ncp-pretrain"] * bool(config.parts),
        *("from transformers import AutoModelForCausalLM" + ", AutoTokenizer" * has_tokenizer, ""),
        f'model = AutoModelForCausalLM.from_pretrained("THIS_FOLDER"{trust})',
        *[f'tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER"{trust})'] * has_tokenizer,
        "```",
    ]
    if model_type == "olmo3" and config.yarn:
        lines += ["", YARN_NOTE]
    return "\n".join(lines) + "\n"
