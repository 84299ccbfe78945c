"""Run folders with given curves, for comparisons whose answers are known. Nothing is trained."""

import json

import yaml

from ncp.analysis.experiments.sweep_index import Entry, add_to_index
from ncp.launch.config import Recipe

STEPS_A_VALIDATION = 10


def record(folder, losses, changes=None, seed=0, seconds_a_step=1.0, validations=None, extra=None, **about):
    """`losses` are held-out losses, ten steps apart; None is one that was not finite. `extra` joins every row."""
    settings = {
        "run.name": folder.name,
        "run.seed": seed,
        "train.steps": STEPS_A_VALIDATION * (validations or len(losses)),
        "train.batch_size": 4,
        "data.seq_len": 25,
    }
    recipe = Recipe().tree()
    for key, value in (settings | (changes or {})).items():
        section, name = key.split(".")
        recipe[section][name] = value
    rows = []
    for index, loss in enumerate(losses, 1):
        steps = STEPS_A_VALIDATION * index
        step = recipe["train"]["start_step"] + steps
        tokens = step * recipe["train"]["batch_size"] * recipe["data"]["seq_len"]
        row = {"step": step, "tokens": tokens, "seconds": steps * seconds_a_step, "loss/ntp": loss, "val/ntp": loss}
        rows.append(row | (extra or {}))
    facts = {"version": 1, "id": "0", "has_saved": False, "parameters": 1000, "flops_per_token": 6e3, "held_out": "a"}
    folder.mkdir(parents=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (folder / "run.json").write_text(json.dumps(facts | about))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def record_grid(folder, loss_of, budgets, sizes, families=("plain", "ncp")):
    """An IsoFLOP sweep in which each run ends at loss_of(family, budget, parameters)."""
    entries = []
    for family in families:
        for budget in budgets:
            for size in sizes:
                name = f"{family}_{size}_{budget:g}"
                changes = {"model.width": size, "model.routes": "none" if family == "plain" else "all"}
                record(folder / name, [9.0, loss_of(family, budget, size)], changes, parameters=size)
                entries.append(Entry(name, name, family, budget, family))
    add_to_index(folder, entries)
    return folder
