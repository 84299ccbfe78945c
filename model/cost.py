"""Parameters and arithmetic of a model, from its config alone."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from .block import Block
from .concepts import Concepts, Signals
from .config import ModelConfig
from .network import LanguageModel
from .parts import Activations
from .rope import rope_tables
from .weights import build_empty, parameter_shapes


def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(shape) for shape in parameter_shapes(config).values())


@dataclass(frozen=True)
class Flops:
    """For one token, forward and backward, without recomputation. A multiply-add counts as two."""

    #: Matmuls with weight matrices and codebooks, and all those of the user's parts.
    matrices: float
    #: Queries against the keys that they can see, and no others.
    attention: float
    #: The routes' weighted sums, and the nearest-code search.
    kernels: float
    #: The classes of the user's parts that could not be traced, and of which only the weight matrices are counted.
    untraced: tuple[str, ...] = ()

    @property
    def total(self) -> float:
        return self.matrices + self.attention + self.kernels

    @property
    def caveats(self) -> list[str]:
        return [
            f"FLOPs, MFU and memory count only the weights of {name}, which cannot run on tensors without values."
            for name in self.untraced
        ]


def attention_flops(config: ModelConfig, lengths: np.ndarray) -> float:
    """For whole documents of these lengths."""
    pairs = 0
    for stack in "encoder", "concepts", "decoder", "mtp":
        length = lengths // config.chunk if stack == "concepts" else lengths
        for window, layers in Counter(config.windows(stack)).items():
            reach = length if window is None else np.minimum(window + 1, length)
            pairs += layers * int((reach * (reach + 1) // 2 + (length - reach) * reach).sum())
    return 12 * config.query_width * pairs


def _calls_of_parts(model: LanguageModel, seq_len: int) -> Iterator[tuple[str, nn.Module, tuple[Any, ...]]]:
    """Each of the user's parts by its path, with arguments for one sequence that hold no values."""
    config, count = model.config, seq_len // model.config.chunk

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(1, *shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)

    states, scores = empty(count, config.width), empty(count, config.segments, config.codes)
    codes = empty(count, config.segments, dtype=torch.int64)
    concepts = Concepts(states, codes, codes.float(), scores, Signals(states, [], config.chunk))
    codebooks = model.concepts and model.concepts.codebooks
    activations = Activations(empty(seq_len, dtype=torch.int64), empty(seq_len, config.width), concepts)
    arguments = {
        "concepts.pooling": (empty(count, config.chunk, config.width),),
        "concepts.quantiser": (states, codebooks),
        "concepts.forecast": (states, scores, codebooks),
        **{f"added_losses.{name}": (activations,) for name in config.added_losses},
    }
    for path, module in model.named_modules():
        if isinstance(module, Block) and "block" in config.parts:
            length = count if path.startswith("concepts.") else seq_len
            rope = rope_tables(config, empty(length, dtype=torch.int64), True, torch.float32)
            # Attention is counted apart.
            yield path, module, (empty(length, config.width), rope, lambda query, *_: query)
        elif path in arguments and path.partition(".")[2] in config.parts:
            yield path, module, arguments[path]


def _saved_values(part: nn.Module, arguments: tuple[Any, ...]) -> int:
    saved: dict[int, Tensor] = {}  # held, so that no id is used twice

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(whole := tensor if tensor._base is None else tensor._base, nn.Parameter):
            saved[id(whole)] = whole
        return tensor

    with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        part(*arguments)
    return sum(each.numel() for each in saved.values())


def values_saved_by_parts(config: ModelConfig, seq_len: int) -> tuple[float, float]:
    """For one token: what the user's blocks keep for the backward pass beyond ours, and what the other parts keep."""
    if not config.parts:
        return 0, 0
    built_in, in_blocks, in_others = build_empty(replace(config, parts={})), 0, 0
    for path, part, arguments in _calls_of_parts(build_empty(config), seq_len):
        if isinstance(part, Block):
            in_blocks += max(_saved_values(part, arguments) - _saved_values(built_in.get_submodule(path), arguments), 0)
        else:
            in_others += _saved_values(part, arguments)
    return in_blocks / seq_len, in_others / seq_len


def flops_per_token(config: ModelConfig, seq_len: int) -> Flops:
    model, concepts = build_empty(config), seq_len // config.chunk
    matrices, kernels = 6.0 * (1 + config.mtp) * config.vocab * config.width, 0.0  # the head, tied or not
    traced, untraced = [], []
    for path, part, arguments in _calls_of_parts(model, seq_len):
        try:
            with FlopCounterMode(display=False) as counter:
                part(*arguments)
        except Exception:  # such as for a branch on a tensor's value
            untraced.append(type(part).__name__)
        else:
            matrices += 3 * counter.get_total_flops() / seq_len
            traced.append(f"{path}.")
    for name, parameter in model.named_parameters():
        share = concepts / seq_len if name.startswith("concepts.") else 1
        is_counted = name.startswith(tuple(traced)) or (name == "concepts.codebooks" and "concepts.forecast." in traced)
        if parameter.ndim > 1 and name not in ("embed.weight", "head.weight", "decoder.gates") and not is_counted:
            matrices += 6 * share * parameter.numel()
        if ".routers." in name and name.endswith(".first"):  # it has one row for each state that the route mixes
            kernels += 6 * share * parameter.numel()
        if name == "concepts.codebooks":
            kernels += 2 * share * parameter.numel()
    attention = attention_flops(config, np.array([seq_len])) / seq_len
    return Flops(matrices, attention, kernels, tuple(dict.fromkeys(untraced)))
