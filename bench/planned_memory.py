"""The memory that `ncp plan` estimates, against what real steps allocate: `python bench/planned_memory.py`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from measure import device_name, peak_bytes, show, this_device

from ncp.data.config import DataConfig
from ncp.data.dataset import Batch
from ncp.model import ModelConfig
from ncp.model.parameters import InitialWeights
from ncp.model.weights import build_empty
from ncp.train.config import OptimConfig, TrainConfig
from ncp.train.distributed.layout import Layout
from ncp.train.distributed.memory import memory_by_part, total
from ncp.train.distributed.ranks import join_ranks
from ncp.train.distributed.sharding import compute_dtype, fill_shards, prepare
from ncp.train.micro_batches import accumulate_gradients, micro_batch_rows, split
from ncp.train.objective import LanguageModelling
from ncp.train.optim.optimizer import Optimizer
from ncp.train.recipe import TrainRecipe


def planned_and_measured(recipe: TrainRecipe) -> tuple[float, int]:
    """Bytes on this rank, from an empty device to the end of a step."""
    with join_ranks(recipe.train.shard_size) as ranks:
        micro_batches, rows = micro_batch_rows(recipe.train, ranks.world)
        tokens = np.random.default_rng(0).integers(recipe.model.vocab, size=(micro_batches * rows, recipe.data.seq_len))
        objective = LanguageModelling(recipe.model, recipe.loss)
        batch = split(Batch(tokens, tokens[:, 0] * 0), micro_batches, rows, objective)

        def start_and_step() -> None:
            model = build_empty(recipe.model)
            prepare(model, ranks, recipe.train)
            fill_shards(model.named_parameters(), InitialWeights(model, 0).rows, ranks)
            optimizer = Optimizer(model, recipe.optim, ranks, compute_dtype(recipe.train, ranks.device))
            optimizer.step(1.0, accumulate_gradients(model, objective, batch, ranks)[0])

        planned = total(memory_by_part(Layout(recipe, ranks.world, ranks.device.type)))
        return planned, peak_bytes(start_and_step, ranks.device)


def recipes(width: int, length: int) -> dict[str, TrainRecipe]:
    model = ModelConfig(16 * width, width, 4, 3 * width, 4, 2, 4, segments=4, codes=32, window=None)
    train = TrainConfig(batch_size=8, micro_batch_size=4)
    base = TrainRecipe(model=model, data=DataConfig(seq_len=length), train=train)
    plain = replace(model, encoder_layers=0, concept_layers=0, decoder_layers=8, routes="none")
    llama: dict[str, Any] = {"pre_norm": True, "qk_norm": "none", "kv_heads": 1, "tie_embeddings": True}
    return {
        "NCP": base,
        "selective recomputation": replace(base, train=replace(train, recompute="selective")),
        "full recomputation, AdamW": replace(base, train=replace(train, recompute="full"), optim=OptimConfig("adamw")),
        "plain, one micro-batch": replace(base, model=plain, train=TrainConfig(batch_size=4, reshard=False)),
        "one short sequence": replace(base, train=TrainConfig(batch_size=1), data=DataConfig(seq_len=length // 4)),
        "a graft onto Llama's blocks": replace(base, model=replace(model, grafted=True, **llama)),
        "bf16": replace(base, train=replace(train, precision="bf16")),
    }


def main() -> None:
    device, _ = this_device()
    rows = []
    for name, recipe in (recipes(1024, 2048) if device.type == "cuda" else recipes(256, 256)).items():
        planned, measured = planned_and_measured(recipe)
        rows.append([name, f"{planned / 2**20:,.0f}", f"{measured / 2**20:,.0f}", f"{planned / measured - 1:+.1%}"])
        torch.compiler.reset()
    show(f"Peak memory on {device_name(device)}", ("recipe", "planned MiB", "measured MiB", "error"), rows)


if __name__ == "__main__":
    main()
