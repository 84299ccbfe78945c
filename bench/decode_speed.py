"""Cached decoding beside transformers: `python bench/decode_speed.py [MODEL]`.

Without a plain MODEL, it times random ones with and without concepts.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from measure import device_name, seconds, show, this_device
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from ncp.model import LanguageModel, ModelConfig, load_model, new_model
from ncp.model.cost import parameter_count
from ncp.model.inference.generation import stream
from ncp.model.storage.export import write_folder

CPU_SIZE = ModelConfig(8192, 256, 4, 688, 4, 2, 4, segments=4, qk_norm="full", window=511)
GPU_SIZE = ModelConfig(100_278, 2048, 16, 5504, 8, 4, 8, segments=16, qk_norm="full")
#: Rows, and tokens in each prompt.
CASES = {"cpu": [(1, 32), (1, 512), (1, 2048), (8, 128)], "cuda": [(1, 32), (1, 2048), (1, 8192), (32, 1024)]}
#: A round is a whole number of chunks, so it has its share of the concept stack.
STEPS, ROUNDS = 8, 7
Prompts = list[list[int]]


def our_steps(model: LanguageModel, prompts: Prompts) -> Iterator[object]:
    return islice(stream(model, prompts, 1 << 30), 0, None, len(prompts))


@torch.inference_mode()
def their_steps(model: Any, prompts: Prompts) -> Iterator[object]:
    """A bare loop, which is faster than their `generate`."""
    tokens, cache = torch.tensor(prompts, device=model.device), None
    while True:
        output = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits.argmax(-1), output.cache
        yield tokens.tolist()


def as_olmo3(model: LanguageModel, context: int) -> Any:
    state = model.state_dict()
    weights: Any = SimpleNamespace(rows=lambda name, _, start, stop: state[name][start:stop])
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), model.config, weights, context, {})
        return AutoModelForCausalLM.from_pretrained(folder)


def take_round(steps: Iterator[object]) -> None:
    list(islice(steps, STEPS))


def main(name: str | None = None) -> None:
    disable_progress_bar()
    device, dtype = this_device()
    if name is None:
        size = GPU_SIZE if device.type == "cuda" else CPU_SIZE
        flat = replace(size, encoder_layers=0, concept_layers=0, decoder_layers=size.layers, routes="none")
        ours = {"plain": new_model(flat, 0, device, dtype), "NCP": new_model(size, 0, device, dtype)}
        theirs = as_olmo3(ours["plain"], 1 << 14)
    else:
        ours, theirs = (
            {"ours": load_model(name, device, dtype)},
            AutoModelForCausalLM.from_pretrained(name, dtype=dtype),
        )
    starts: dict[str, Callable[[Prompts], Iterator[object]]] = {
        "transformers": partial(their_steps, theirs.to(device)),
        **{label: partial(our_steps, model) for label, model in ours.items()},
    }
    rows = []
    for batch, length in CASES[device.type]:
        prompts = torch.randint(theirs.config.vocab_size, (batch, length), generator=torch.manual_seed(0)).tolist()
        # The round that warms up also reads the prompts.
        times = seconds({name: partial(take_round, start(prompts)) for name, start in starts.items()}, device, ROUNDS)
        speeds = (f"{1e3 * each / STEPS:.1f} ({times['transformers'] / each:.2f}x)" for each in times.values())
        rows.append([str(batch), f"{length:,}", *speeds])
    sizes = (f"{label} {parameter_count(model.config) / 1e6:,.1f}M" for label, model in ours.items())
    title = f"ms a step (speed against transformers); {', '.join(sizes)}; {device_name(device)}"
    show(title, ["rows", "prompt tokens", *starts], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
