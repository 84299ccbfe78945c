"""Random chains of stages, whose ancestors are deleted on the way. Each seed gives one chain."""

import random
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from runs import VOCAB, run
from transformers import AutoModelForCausalLM, dynamic_module_utils

from ncp.launch.recipe import load_recipe
from ncp.model import export_model, load_model
from ncp.model.storage.loading import open_model
from ncp.train import train
from ncp.train.monitoring.validation import Validator
from ncp.train.trainer import Trainer

SOURCES = ("web", "code", "maths")
TOKENS = 6000
PLAIN = {"model.encoder_layers": 0, "model.concept_layers": 0, "model.routes": "none"}


class Observer:
    """Finds each row that is trained or validated on in the text, without the help of the runs' own records."""

    def __init__(self, folder, monkeypatch):
        self.ids = np.random.default_rng(0).integers(1, VOCAB, (len(SOURCES), TOKENS)).astype("<u2")
        for name, ids in zip(SOURCES, self.ids, strict=True):
            ids.tofile(folder / f"{name}.npy")
        self.windows, self.trained, self.held_out = [], set(), set()
        own_part, validator = Trainer.own_part, Validator.__init__

        def training(trainer, batch):
            self.windows += map(self.places, batch.tokens)
            self.trained.update(*map(self.places, batch.tokens))
            return own_part(trainer, batch)

        def validating(instance, held_out, *arguments, **options):
            rows = held_out.held_out(0, 1).tokens
            assert len(rows)
            self.held_out.update(*map(self.places, rows))
            validator(instance, held_out, *arguments, **options)

        monkeypatch.setattr(Trainer, "own_part", training)
        monkeypatch.setattr(Validator, "__init__", validating)

    def places(self, row):
        start = self.ids.tobytes().index(row.astype("<u2").tobytes()) // 2
        return range(start, start + len(row))


@pytest.fixture(scope="module", autouse=True)
def own_module_cache(tmp_path_factory):
    """Keep the copies that transformers makes of an export's code out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield


def random_data(dice, folder):
    """Copy the shards to new names, and group and weight them anew."""
    groups = defaultdict(list)
    for name in dice.sample(SOURCES, dice.randint(2, 3)):
        copy = shutil.copy(folder / f"{name}.npy", folder / f"{dice.getrandbits(32)}.npy")
        groups[dice.choice("abc")].append(str(copy))
    settings = {"data.paths": "[]", "data.held_out.windows": dice.choice([6, 12])}
    for name, paths in groups.items():
        settings |= {f"data.sources.{name}": f"[{','.join(paths)}]", f"data.weights.{name}": dice.randint(1, 3)}
    return settings


def random_stages(dice):
    """Return the stages after pretraining. A graft needs a plain model, so a chain has at most one."""
    optional = dice.sample(["new mix", "new mix", "longer context", "graft", "export"], dice.randint(3, 5))
    return [*optional, "lora", *["lora"] * dice.randint(0, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_chain_replays_nothing_validates_on_new_text_and_exports_its_logits(seed, tmp_path, monkeypatch):
    dice, observer = random.Random(seed), Observer(tmp_path, monkeypatch)
    data = random_data(dice, tmp_path) | {"data.seq_len": 16, "train.batch_size": 20, "log.validate_every": None}
    parent = run(None, tmp_path / "0", data | PLAIN | {"train.steps": 4})
    ancestors, has_optimizer = [], True
    for number, stage in enumerate(random_stages(dice), 1):
        folder, keys = tmp_path / str(number), {}
        if stage == "export":
            export_model(parent, folder)
        else:
            if stage == "new mix":
                data = {key: each for key, each in data.items() if not key.startswith(("data.sources", "data.weights"))}
                data |= random_data(dice, tmp_path)
            elif stage == "longer context":
                data["data.seq_len"], keys["model.yarn.factor"] = 32, 2
            else:
                keys = {"graft.routes": "all"} if stage == "graft" else {"adapt.method": "lora", "adapt.rank": 2}
            can_go_on = has_optimizer and stage in ("new mix", "longer context")
            init_with = dice.choice(["weights", "optimizer", "progress"]) if can_go_on else "weights"
            done = open_model(parent).step if init_with == "progress" else 0
            if init_with != "progress":
                data["run.seed"] = dice.randint(0, 1)
            keys |= {"train.init_from": parent, "train.init_with": init_with, "train.batch_size": dice.randint(5, 10)}
            run(None, folder, data | keys | {"train.steps": done + 2, "train.stop_at": done + 1})
        ancestors.append(parent)
        for ancestor in dice.sample(ancestors, dice.randint(0, len(ancestors))):
            shutil.rmtree(ancestor, ignore_errors=True)
        if stage != "export":
            train(load_recipe(folder))
        parent, has_optimizer = folder, stage != "export"

    assert len(set(observer.windows)) == len(observer.windows), "a window was replayed"
    assert not observer.held_out & observer.trained

    for ancestor in ancestors:
        shutil.rmtree(ancestor, ignore_errors=True)
    export_model(parent, tmp_path / "export")
    tokens = torch.from_numpy(observer.ids[:, : data["data.seq_len"]].astype(np.int64))
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    torch.testing.assert_close(theirs(tokens).logits, load_model(parent)(tokens).logits, atol=1e-4, rtol=0)
