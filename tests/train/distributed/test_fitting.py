"""The sharding that a run takes by default, and the traffic and time that are estimated for it."""

import random
from itertools import product

import pytest
import workers
from runs import on_ranks, run, small_recipe

from ncp.errors import InputError
from ncp.launch.recipe import load_recipe, resolved_yaml
from ncp.model.storage.loading import open_model
from ncp.train.distributed.fitting import CLEAR_GAIN, RESHARDING, Budget, choose_layout, shard_sizes
from ncp.train.distributed.hardware import GPUS
from ncp.train.distributed.layout import Layout
from ncp.train.distributed.memory import GIB
from ncp.train.distributed.step_time import ORDINARY_NETWORK, step_time, traffic
from ncp.train.resuming import with_stored_layout


@pytest.mark.parametrize(
    ("name", "overrides", "world", "gpu", "expected"),
    [
        ("ncp-190m", [], 1, "rtx-4090", (1, False)),
        ("ncp-190m", [], 16, "h100", (8, False)),
        ("ncp-8.9b", [], 64, "h200", (8, False)),
        ("ncp-8.9b", [], 64, "h100", (8, "token_blocks")),
        ("ncp-8.9b", ["train.shard_size=null"], 64, "h100", (64, False)),
        ("ncp-8.9b", ["train.reshard=true"], 64, "h100", (8, True)),
        ("ncp-8.9b", ["train.recompute=selective"], 64, "a100-40", (32, True)),  # one node is too small
        ("ncp-8.9b", [], 512, "h100", (512, False)),  # with one micro-batch, replicas would send more
        ("ncp-8.9b", [], 64, "a100-40", (64, True)),  # nothing fits
    ],
)
def test_the_default_layout(name, overrides, world, gpu, expected):
    asked = Layout(load_recipe(name, overrides), world, gpu=GPUS[gpu])
    chosen = choose_layout(asked, Budget(GPUS[gpu].gib * GIB))
    assert (chosen.shards, chosen.recipe.train.reshard) == expected


@pytest.mark.parametrize("seed", range(8))
def test_the_choice_fits_whenever_any_layout_does_and_none_is_clearly_faster(seed):
    chance = random.Random(seed)
    recipe = load_recipe("ncp-1b", [f"train.batch_size={chance.choice([48, 96])}"])
    asked = Layout(recipe, chance.choice([4, 12, 16]), gpu=GPUS[chance.choice(["h100", "l40s"])], node_size=4)
    budget = Budget(chance.uniform(10, 60) * GIB, expandable=chance.random() < 0.5)
    options = product(shard_sizes(asked), RESHARDING, range(1, recipe.train.rows_a_rank(asked.world) + 1))
    layouts = (asked.changed(shard_size=size, reshard=mode, micro_batch_size=rows) for size, mode, rows in options)
    times = [step_time(each, ORDINARY_NETWORK).total for each in layouts if budget.fits(each)]
    chosen = choose_layout(asked, budget)
    assert budget.fits(chosen) == bool(times)
    assert not times or step_time(chosen, ORDINARY_NETWORK).total <= CLEAR_GAIN * min(times)


@pytest.fixture(scope="module")
def collectives(shards, tmp_path_factory):
    """For each value of train.reshard, its recipe and what the first of four ranks does in a step."""
    settings = {"train.shard_size": 2, "train.batch_size": 12, "train.micro_batch_size": 1, "train.steps": 2}
    settings |= {"model.encoder_layers": 4, "model.decoder_layers": 4, "data.held_out.windows": 0}
    folder = tmp_path_factory.mktemp("collectives")
    recipes = [small_recipe(shards, folder / str(each), settings | {"train.reshard": each}) for each in RESHARDING]
    events = on_ranks(4, workers.train_listing_collectives, recipes)[0]
    return dict(zip(RESHARDING, zip(recipes, events, strict=True), strict=True))


@pytest.mark.parametrize("reshard", RESHARDING)
def test_the_estimated_traffic_is_that_of_fsdps_collectives(reshard, collectives):
    recipe, events = collectives[reshard]
    estimated = traffic(Layout(recipe, 4, "cpu"))
    # Of two ranks, each receives half of a gathered or scattered tensor, and all of one that is all-reduced.
    for purpose, name, share in [
        ("gathering weights", "all-gather", 0.5),
        ("reducing gradients", "reduce-scatter", 0.5),
        ("between replicas", "all-reduce", 1),
    ]:
        assert estimated[purpose] == pytest.approx(share * sum(size for kind, size in events if kind == name), rel=0.06)


@pytest.mark.parametrize("reshard", RESHARDING)
def test_a_micro_batch_does_not_wait_for_the_reductions_of_the_one_before(reshard, collectives):
    kinds = [kind for kind, _ in collectives[reshard][1]]
    assert kinds.count("wait for reductions") == 1 and kinds.index("wait for reductions") > kinds.index("all-reduce")
    # Only the first micro-batch gathers the embedding and the first block, which it needs at once.
    assert kinds.count("gathered for the embedding") == kinds.count("gathered for the first block") == 1


@pytest.mark.parametrize(("text", "value"), [("False", False), ("yes", True), ("token_blocks", "token_blocks")])
def test_reshard_is_a_boolean_or_a_word(text, value):
    assert load_recipe("tiny", [f"train.reshard={text}"]).train.reshard == value


@pytest.mark.parametrize("setting", ["train.reshard=tokens", "train.shard_size=0", "train.shard_size=node"])
def test_other_layouts_are_refused(setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        load_recipe("tiny", [setting])


def test_a_resumed_run_keeps_its_layout_unless_it_is_told_otherwise(shards, tmp_path):
    def layout_after(changes):
        train = load_recipe(run(shards, tmp_path, changes) / "recipe.yaml").train
        return train.shard_size, train.reshard

    layout_after({"train.stop_at": 1, "train.shard_size": None, "train.reshard": True})  # the defaults of 0.2.0
    assert layout_after({"train.stop_at": 2}) == layout_after({"train.stop_at": 3}) == (None, True)
    (job := tmp_path / "job.yaml").write_text(resolved_yaml(small_recipe(shards, tmp_path), with_typed=True))
    submitted = with_stored_layout(load_recipe(job), open_model(tmp_path), 64).train
    assert (submitted.shard_size, submitted.reshard) == (None, True)
    assert layout_after({"train.shard_size": "auto", "train.reshard": "auto"}) == ("auto", "auto")
