"""What the concept gives a drafter: trains with it and without, then measures accepted length and speed-up.

    python bench/draft_concept.py runs/base shards/mine runs/drafters [key=value ...]

The keys change the recipe draft-small. Runs that are finished are not trained again.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from measure import device_name, show, this_device

from ncp.data.shards.corpus import Corpus
from ncp.launch.recipe import load_recipe
from ncp.model import LanguageModel, Sampling, Tally, generate, load_drafter, load_model, speculate
from ncp.model.drafter.network import Drafter
from ncp.train.loop import train

Prompts = Sequence[Sequence[int]]
#: Lengths of the prompts, which end at every place in a chunk.
PROMPT_TOKENS = range(32, 40)
BATCH = 32


def accepted_length(
    model: LanguageModel, drafter: Drafter, prompts: Prompts, tokens: int, sampling: Sampling
) -> tuple[float, list[list[int]]]:
    tally, new = Tally(), []
    for start in range(0, len(prompts), BATCH):
        new += speculate(model, drafter, prompts[start : start + BATCH], tokens, sampling, seed=start, tally=tally)
    return tally.accepted_length, new


def speedup(model: LanguageModel, drafter: Drafter, prompts: Prompts, tokens: int, sampling: Sampling) -> float:
    """Whole generations, one prompt at a time, the prompt's own pass included. The two take turns."""
    decoders = partial(generate, model), partial(speculate, model, drafter)
    for decode in decoders:  # to warm up
        decode(prompts[:1], 6, sampling)
    times = [0.0, 0.0]
    for seed, prompt in enumerate(prompts):
        for index, decode in enumerate(decoders):
            started = time.perf_counter()
            decode([prompt], tokens, sampling, seed=seed)
            times[index] += time.perf_counter() - started
    return times[0] / times[1]


def spread(values: list[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.3f}{deviation} ({', '.join(f'{value:.3f}' for value in values)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("shards")
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.6, 1])
    parser.add_argument("--tokens", type=int, default=80, help="new tokens for each prompt")
    parser.add_argument("--prompts", type=int, default=64, help="held-out prompts for the accepted length")
    parser.add_argument("--timed", type=int, default=4, help="held-out prompts that each drafter is timed on")
    options = parser.parse_intermixed_args()

    runs = {}
    for seed in range(options.seeds):
        for concept in True, False:
            folder = options.out / f"{'with' if concept else 'without'}-{seed}"
            given = [f"train.init_from={options.target}", f"data.paths={options.shards}", *options.overrides]
            recipe = load_recipe("draft-small", [*given, f"run.dir={folder}", f"run.seed={seed}"])
            recipe.draft.concept = concept
            train(recipe)
            runs[concept, seed] = folder

    device, dtype = this_device()
    model = load_model(options.target, device, dtype)
    windows = Corpus(recipe.data, 0, model.config.vocab).held_out(0, 1).tokens.tolist()
    every = [row[: PROMPT_TOKENS[index % len(PROMPT_TOKENS)]] for index, row in enumerate(windows)]
    prompts = every[: options.prompts]
    greedy = generate(model, prompts, options.tokens)
    found: dict[tuple[str, float, bool], list[float]] = defaultdict(list)
    same = 0
    for (concept, seed), folder in runs.items():
        drafter = load_drafter(folder, options.target, device, dtype)
        timed = every[seed :: options.seeds][:: max(len(every) // options.seeds // max(options.timed, 1), 1)]
        for temperature in options.temperatures:
            sampling = Sampling(temperature)
            if prompts:
                length, new = accepted_length(model, drafter, prompts, options.tokens, sampling)
                found["accepted length", temperature, concept].append(length)
                same += sum(ours == theirs for ours, theirs in zip(new, greedy, strict=True)) * (temperature == 0)
            if options.timed:
                ratio = speedup(model, drafter, timed[: options.timed], options.tokens, sampling)
                found["speed-up", temperature, concept].append(ratio)

    rows = []
    for name, temperature in sorted({key[:2] for key in found}):
        without, with_it = found[name, temperature, False], found[name, temperature, True]
        gains = [ours - theirs for ours, theirs in zip(with_it, without, strict=True)]
        rows.append([name, f"{temperature:g}", *map(spread, (without, with_it, gains))])
    title = f"Mean ± deviation over seeds; {device_name(device)}"
    show(title, ["", "temperature", "without the concept", "with it", "difference"], rows)
    if prompts and 0 in options.temperatures:
        print(f"{same} of {len(prompts) * len(runs)} greedy outputs are those of plain decoding.")


if __name__ == "__main__":
    main()
