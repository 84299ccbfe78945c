"""A forward and backward pass of NCP against plain models and peers: `python bench/step_speed.py`."""

import argparse
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import contenders
import torch
from contenders import Contender, plain_of
from measure import device_name, gpu_gib, peak_bytes, saved_bytes, seconds, show, this_device

from ncp.model import ModelConfig
from ncp.model.cost import flops_per_token
from ncp.train.distributed.hardware import keep_freed_memory, peak_flops

#: The part of a large shape's memory that does not shrink with its depth.
HEAD_GIB = 6


@dataclass(frozen=True)
class Shape:
    name: str
    model: ModelConfig
    batch: int
    length: int
    #: The most that NCP may take, over the plain model's time.
    target: float
    #: What a GPU needs for it.
    gib: float = 0

    def within(self, gib: float) -> "Shape":
        """With half the layers, again and again, until it fits so much memory."""
        if self.gib <= gib or self.model.concept_layers == 1:
            return self
        model = self.model
        half = self.at_depth(model.encoder_layers // 2, model.concept_layers // 2, model.decoder_layers // 2)
        return replace(half, gib=(self.gib + HEAD_GIB) / 2).within(gib)

    def at_depth(self, encoder: int, concepts: int, decoder: int) -> "Shape":
        layers = {"encoder_layers": encoder, "concept_layers": concepts, "decoder_layers": decoder}
        return replace(self, model=replace(self.model, **layers))  # type: ignore[arg-type]

    def describe(self) -> str:
        model = self.model
        layers = f"{model.encoder_layers}/{model.concept_layers}/{model.decoder_layers}"
        return f"width {model.width}, layers {layers}, vocabulary {model.vocab}, {self.batch} x {self.length} tokens"


def _model(vocab_size: int, width: int, ffn_width: int, *layers: int) -> ModelConfig:
    groups = max(width // 128, 1)
    return ModelConfig(vocab_size, width, groups, ffn_width, *layers, qk_norm="full", segments=groups)  # type: ignore


LAPTOP = Shape("laptop", _model(2048, 512, 1376, 8, 4, 8), 1, 512, 1.15)
PROTOTYPE = Shape("the authors' prototype", _model(100_278, 2048, 8192, 8, 8, 8), 16, 2048, 1.20, 70)
RELEASED = Shape("8.9B", _model(100_278, 4096, 11008, 16, 8, 16), 1, 8192, 1.15, 66)

#: Each contender's builder, and whether it is a plain model.
FIELD: dict[str, tuple[Callable[..., Contender], bool]] = {
    "plain": (contenders.ours, True),
    "NCP": (contenders.ours, False),
    "NCP, stacked routes": (contenders.stacked, False),
    "transformers Olmo3": (contenders.transformers_olmo3, True),
    "OLMo-core": (contenders.olmo_core, True),
}


@dataclass
class Figures:
    seconds: float
    tokens_per_s: float
    mfu: float
    #: Beyond the weights.
    peak: int
    saved: int


def race(shape: Shape, names: Sequence[str], compiled: bool, rounds: int) -> Iterator[tuple[str, Figures | str]]:
    """Each contender's figures, or why there are none."""
    device, dtype = this_device()
    tokens = torch.randint(shape.model.vocab, (shape.batch, shape.length), device=device)
    # A GPU holds one contender at a time. A CPU is shared with other programs, so there they take turns.
    for heat in [[name] for name in names] if device.type == "cuda" else [names]:
        built, memory, configs = {}, {}, {}
        for name in heat:
            build, is_plain = FIELD[name]
            configs[name] = plain_of(shape.model) if is_plain else shape.model
            try:
                built[name] = build(configs[name], tokens, dtype, compiled)
                built[name].step()
                saved = saved_bytes(built[name].loss, built[name].model.parameters())
                memory[name] = peak_bytes(built[name].step, device), saved
            except (ImportError, torch.OutOfMemoryError) as error:
                built.pop(name, None)
                yield name, "not installed" if isinstance(error, ImportError) else "out of memory"
        for name, time in seconds({name: each.step for name, each in built.items()}, device, rounds).items():
            speed = tokens.numel() / time
            mfu = speed * flops_per_token(configs[name], shape.length).total / peak_flops(device, dtype)
            yield name, Figures(time, speed, mfu, *memory[name])
        built.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _cells(figures: Figures | str, plain: Figures | str) -> list[str]:
    if isinstance(figures, str):
        return [figures]
    cells = [f"{figures.seconds * 1e3:,.0f}", f"{figures.tokens_per_s:,.0f}", f"{figures.mfu:.0%}"]
    cells += [f"{figures.peak / 2**20:,.0f}", f"{figures.saved / 2**20:,.0f}"]
    if isinstance(plain, str):
        return cells
    return [*cells, f"{figures.seconds / plain.seconds:.2f}x", f"{figures.saved / plain.saved:.2f}x"]


COLUMNS = ("ms", "tokens/s", "MFU", "peak MiB", "saved MiB", "time / plain", "saved / plain")


def compare(shape: Shape, compiled: bool, rounds: int) -> None:
    found = dict(race(shape, list(FIELD), compiled, rounds))
    title = f"{'Compiled' if compiled else 'Eager'}: {shape.describe()} (target for NCP: {shape.target:.2f}x)"
    show(title, ("model", *COLUMNS), ([name, *_cells(found[name], found["plain"])] for name in FIELD))


def growth(base: Shape, compiled: bool, rounds: int) -> None:
    """The routes read a number of states that is quadratic in depth; what they save must not be."""
    shapes = [base.at_depth(depth, depth // 2, depth) for depth in (4, 8, 16)]
    shapes.append(replace(shapes[0], length=10 * base.length))
    rows = []
    for shape in shapes:
        found = dict(race(shape, list(FIELD)[:3], compiled, rounds))
        rows += [[shape.describe(), name, *_cells(each, found["plain"])] for name, each in found.items()]
    show("Growth with depth and tokens (target for NCP at 16/8/16: 1.25x saved)", ("shape", "model", *COLUMNS), rows)


def main() -> None:
    device, _ = this_device()
    on_gpu = device.type == "cuda"
    shapes = [each.within(gpu_gib()) for each in (PROTOTYPE, RELEASED)] if on_gpu else [LAPTOP]
    base = replace(PROTOTYPE, batch=1) if on_gpu else replace(LAPTOP, length=256)
    parts = {
        "eager": [partial(compare, shape, False) for shape in shapes],
        "compiled": [partial(compare, shape, True) for shape in shapes],
        "growth": [lambda rounds: growth(base, on_gpu, max(rounds // 3, 1))],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(device_name(device))
    keep_freed_memory()  # as in training, and for all contenders alike
    for name in [options.only] if options.only else parts:
        for part in parts[name]:  # type: ignore[attr-defined]
            part(options.rounds)


if __name__ == "__main__":
    main()
