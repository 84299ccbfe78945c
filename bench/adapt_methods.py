"""Gain and forgetting of each method of adaptation, at a tuned rate: `python bench/adapt_methods.py BASE SHARDS OUT`.

Finished runs in OUT are kept, so the same command goes on after an interruption.
"""

import argparse
import math
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from measure import show

from ncp.launch.recipe import load_recipe
from ncp.train.folder import RunFolder
from ncp.train.loop import train

#: Rates are 10^(n/2). Each method's search starts at this n.
FIRST_RUNGS = {"vq": -3, "lora": -3, "full": -6}
TUNING_SEED, SEEDS = 0, (1, 2, 3)
#: Tuning measures fewer held-out windows, and no general text.
TUNING = ["data.held_out.windows=48", "adapt.general.windows=0"]
MEASURING = ["data.held_out.windows=128", "adapt.general.windows=128"]
TARGET, GENERAL = "change/val/ntp", "change/general/ntp"


def rate_of(rung: int) -> str:
    return f"{10 ** (rung / 2):.2g}"


def last_row(settings: list[str], out: Path, method: str, rung: int, seed: int) -> dict[str, Any]:
    folder = out / f"{method}_lr{rate_of(rung)}_seed{seed}"
    own = [f"adapt.method={method}", f"optim.lr={rate_of(rung)}", f"run.seed={seed}", f"run.dir={folder}"]
    with redirect_stdout(sys.stderr):
        train(load_recipe("adapt-small", [*(TUNING if seed == TUNING_SEED else MEASURING), *settings, *own]))
    return RunFolder(folder).rows()[-1]


def tune(settings: list[str], out: Path, method: str) -> dict[int, float]:
    """The change in the target's loss at each rung tried. It goes on until the best has a neighbour on each side."""
    tried: dict[int, float] = {}
    best = FIRST_RUNGS[method]
    while untried := [rung for rung in (best, best - 1, best + 1) if rung not in tried]:
        change = last_row(settings, out, method, untried[0], TUNING_SEED)[TARGET]
        tried[untried[0]] = math.inf if change is None else change
        best = min(tried, key=tried.__getitem__)
    return dict(sorted(tried.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="a run, whose held-out set is the general text")
    parser.add_argument("shards", help="of the new domain, in the base's tokenizer")
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", help="changes to the recipe adapt-small")
    parser.add_argument("--methods", nargs="+", choices=FIRST_RUNGS, default=list(FIRST_RUNGS))
    options = parser.parse_args()
    settings = [f"train.init_from={options.base}", f"data.paths={options.shards}", *options.overrides]

    searches, results = [], []
    for method in options.methods:
        tried = tune(settings, options.out, method)
        searches.append([method, "  ".join(f"{rate_of(rung)}: {change:+.4f}" for rung, change in tried.items())])
        best = min(tried, key=tried.__getitem__)
        rows = [last_row(settings, options.out, method, best, seed) for seed in SEEDS]
        results.append([method, rate_of(best)])
        for key in TARGET, GENERAL:
            changes, before = [row[key] for row in rows], rows[0][key.removeprefix("change/")] - rows[0][key]
            results[-1] += [f"{before:.4f}", f"{statistics.mean(changes):+.4f} ± {statistics.stdev(changes):.4f}"]
    show(f"Change in the target's loss by learning rate, on seed {TUNING_SEED}", ("method", "rates"), searches)
    columns = "method", "rate", "target before", "change ± sd", "general before", "change ± sd"
    show(f"Held-out loss over seeds {SEEDS}", columns, results)


if __name__ == "__main__":
    main()
