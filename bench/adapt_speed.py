"""A forward and backward pass of each method of adaptation: `python bench/adapt_speed.py`."""

import argparse
import gc

import torch
from measure import Work, device_name, seconds, show, this_device

from ncp.data.config import DataConfig
from ncp.model import Labels, ModelConfig
from ncp.model.parameters import InitialWeights
from ncp.model.weights import fill
from ncp.train.adapt_config import AdaptConfig
from ncp.train.distributed.sharding import compile_and_recompute
from ncp.train.objective import Sequences
from ncp.train.recipe import TrainRecipe
from ncp.train.tasks import Task, task_class

#: The least share of the ratio of their FLOPs by which `vq` must be faster than `full`.
TARGET = 0.85
#: Tokens a second on a GPU.
PAPER = {"vq": 15_632, "lora": 10_400, "full": 7_739}
#: A model and a length. The first has the proportions of the second.
LAPTOP = ModelConfig(2048, 384, 3, 1032, 4, 2, 4, qk_norm="full", segments=3), 512
RELEASED = ModelConfig(100_278, qk_norm="full"), 4096


def one_pass(task: Task, batch: Sequences, dtype: torch.dtype) -> Work:
    """Without the optimiser, whose share depends on the batch. It would only add to the lead of `vq` over `full`."""
    device = batch.tokens.device
    model = task.model.to(dtype).to_empty(device=device)
    fill(model, InitialWeights(model, 0))
    compile_and_recompute(model, compiled=device.type == "cuda")
    counts = task.objective.counts(batch)

    def work() -> None:
        task.objective(model, batch, counts).loss.backward()
        model.zero_grad()

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=13)
    rounds = parser.parse_args().rounds
    device, dtype = this_device()
    config, length = RELEASED if device.type == "cuda" else LAPTOP
    tokens = torch.randint(config.vocab, (1, length), device=device)
    batch = Sequences(tokens, Labels.of(tokens))

    times: dict[str, float] = {}
    flops, trained = {}, {}
    # A GPU holds one model at a time. A CPU is shared with other programs, so there they take turns.
    for heat in [[method] for method in PAPER] if device.type == "cuda" else [list(PAPER)]:
        rivals = {}
        for method in heat:
            recipe = TrainRecipe(model=config, data=DataConfig(seq_len=length), adapt=AdaptConfig(method))
            task = task_class(recipe)(recipe)
            flops[method] = task.flops_per_token
            trained[method] = sum(each.numel() for each in task.model.parameters() if each.requires_grad)
            rivals[method] = one_pass(task, batch, dtype)
        times |= seconds(rivals, device, rounds)
        del rivals, task
        gc.collect()

    def cells(method: str) -> list[str]:
        gains = times["full"] / times[method], flops["full"] / flops[method], PAPER[method] / PAPER["full"]
        return [method, f"{trained[method]:,}", f"{length / times[method]:,.0f}", *(f"{each:.2f}x" for each in gains)]

    print(device_name(device))
    layers = f"{config.encoder_layers}/{config.concept_layers}/{config.decoder_layers}"
    columns = "method", "trained", "tokens/s", "speed / full", "by FLOPs", "in the paper"
    show(f"Adaptation: width {config.width}, layers {layers}, 1 x {length} tokens", columns, map(cells, PAPER))
    lead, share = times["lora"] / times["vq"], (times["full"] / times["vq"]) / (flops["full"] / flops["vq"])
    print(f"vq is {lead:.2f}x as fast as lora (target: above 1): {'met' if lead > 1 else 'MISSED'}")
    verdict = "met" if share >= TARGET else "MISSED"
    print(f"vq's lead over full is {share:.0%} of the ratio of their FLOPs (target: {TARGET:.0%}): {verdict}")


if __name__ == "__main__":
    main()
