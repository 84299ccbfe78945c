"""What the tests run on the null GPU, each in a process of its own. A scenario returns what it saw, as JSON."""

import json
import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import null_gpu


def on_null_gpu(*arguments, check=True, variables=None, **card):
    """Runs Python with these arguments."""
    paths = os.pathsep.join([str(null_gpu.HERE), str(null_gpu.HERE.parents[1] / "bench")])
    environment = os.environ | null_gpu.environment(**card) | {"PYTHONPATH": paths} | (variables or {})
    environment = {name: value for name, value in environment.items() if value is not None}
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def seen_in(scenario, *arguments, **options):
    result = on_null_gpu(__file__, scenario.__name__, json.dumps(arguments, default=str), **options)
    seen = json.loads(result.stdout.splitlines()[-1])
    assert seen["bad_grids"] == seen["wrong_device_launches"] == 0, seen
    return seen


def _triton_variants():
    from triton.runtime.jit import JITFunction

    modules = [module for name, module in sys.modules.items() if name.startswith("ncp.kernels.")]
    kernels = {each for module in modules for each in vars(module).values() if isinstance(each, JITFunction)}
    return sum(len(cache[0]) for kernel in kernels for cache in kernel.device_caches.values())


def steps(name, overrides, world, card, count=4):
    """Steps of a bundled recipe, as the first of `world` ranks. The counts are those of the last but one."""
    import torch
    from train_speed import before_each_step

    from ncp.analysis.planning.plan import make_plan
    from ncp.launch.recipe import load_recipe
    from ncp.train import trainer
    from ncp.train.distributed.memory import total
    from ncp.train.tasks import architecture_from_parent

    if world > 1:
        null_gpu.fake_group(world)

    at_start, resolve_layout = {}, trainer.resolve_layout

    def noting_the_choice(*arguments, **options):
        config = resolve_layout(*arguments, **options)
        at_start.update(config=config, free=torch.cuda.mem_get_info()[0], nccl=null_gpu.counts()["nccl_bytes"])
        return config

    trainer.resolve_layout = noting_the_choice
    trainer.fill_shards = lambda *_: None  # drawing billions of first values takes minutes
    recipe = load_recipe(name, overrides)
    recipe.model = architecture_from_parent(recipe) or recipe.model
    if recipe.train.init_from and not os.path.exists(recipe.train.init_from):  # a later stage, without its parent
        recipe.train.init_from, recipe.train.init_with = None, "weights"
    *_, start, end = before_each_step(
        recipe, count, lambda: dict(null_gpu.counts(), allocated=torch.cuda.memory_allocated())
    )
    config = at_start["config"]
    by_default, as_run = (make_plan(each, world, card, 0.45) for each in (recipe, replace(recipe, train=config)))
    return {
        "step": {key: end[key] - start[key] for key in end},
        "graph_breaks": list(torch._dynamo.utils.counters["graph_break"]),
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "variants": _triton_variants(),
        "growth": end["allocated"] - start["allocated"],
        "peak": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "retries": torch.cuda.memory_stats()["num_alloc_retries"],
        "free": at_start["free"],
        "late_nccl_bytes": null_gpu.counts()["nccl_bytes"] - at_start["nccl"],
        "planned": total(as_run.memory),
        "fits": as_run.fits,
        "layout": [config.shard_size, config.reshard],
        "planned_layout": [by_default.shard_size, by_default.reshard],
        "micro_batches": [as_run.micro_batches, as_run.micro_batch_size],
    }


def command(*arguments):
    from ncp.launch.cli import app

    app(list(arguments), standalone_mode=False)
    return {}


def fitted(name, overrides, world):
    """The layout that a bundled recipe gets, without a step."""
    import torch

    from ncp.launch.recipe import load_recipe
    from ncp.train.distributed.free_memory import fit_to_gpus
    from ncp.train.distributed.ranks import join_ranks

    null_gpu.fake_group(world)
    with join_ranks("auto") as ranks:
        config = fit_to_gpus(load_recipe(name, overrides), ranks, must_fit=True)
        return {"shards": [config.shard_size, ranks.shards], "free": torch.cuda.mem_get_info()[0]}


def first_rank_of(world, *arguments):
    """A command, as the first of `world` ranks."""
    import torch

    null_gpu.fake_group(world)
    os.environ.update(RANK="0", WORLD_SIZE="1")
    command(*arguments)
    return {"retries": torch.cuda.memory_stats()["num_alloc_retries"]}


def speedrun_measurement():
    from ncp.launch.speedrun.design import SIZES
    from ncp.launch.speedrun.machine import Machine, measure

    machine = Machine.here()
    step = measure(machine, SIZES[2], 1024, ["train.compile=false"]).step_seconds["ncp"]
    devices = [worker["CUDA_VISIBLE_DEVICES"] for worker in machine.workers]
    return {"machine": machine.description, "devices": devices, "step": step}


def scored_after_step_two(overrides, world):
    """Decoding stands in for lm-eval. Returns the memory before steps 2 and 4."""
    import torch
    from train_speed import before_each_step

    from ncp.launch.recipe import Recipe, load_recipe
    from ncp.model import generate

    if world > 1:
        null_gpu.fake_group(world)
    copies = []

    def scorer(whole_model, *_):
        model = whole_model()
        generate(model, [[1] * 80, [2]], 5)
        copies.append(sorted({f"{type(each).__name__} {each.device} {each.dtype}" for each in model.parameters()}))
        return {}

    Recipe.scorer = lambda *_: scorer
    recipe = load_recipe("tiny", [*overrides, "model.vocab_size=512", "eval.every=2"])
    return {"memory": before_each_step(recipe, 4, torch.cuda.memory_allocated)[1::2], "copies": copies}


def on_the_second_gpu():
    import torch
    from models import SMALL

    from ncp.model import Labels, generate, new_model

    model = new_model(SMALL, device="cuda:1", dtype=torch.bfloat16)
    tokens = torch.zeros(2, 80, dtype=torch.int64, device="cuda:1")
    losses = model(tokens, Labels.of(tokens))
    (losses.head + losses.sums["ncp"] + losses.sums["vq"]).backward()
    generate(model, [[1] * 80], 5)
    return {"current": torch.cuda.current_device()}


def check_with_tf32():
    """Returns the precision of float32 matmuls during the check before a run, and after it."""
    import torch

    from ncp.kernels import check

    during, values_and_gradients = set(), check._values_and_gradients

    def watched(*arguments):
        during.add(torch.backends.cuda.matmul.fp32_precision)
        return values_and_gradients(*arguments)

    check._values_and_gradients = watched
    before = torch.backends.cuda.matmul.allow_tf32
    check.check_kernels(check.Sizes(), torch.device("cuda"), torch.float32)
    return {"before": before, "during": list(during), "after": torch.backends.cuda.matmul.allow_tf32}


def deep_routes_in_long_chunks():
    import torch

    from ncp.kernels.check import Sizes, cases, largest_error

    trials = ("route from concept states", 17, torch.bfloat16), ("route within a stack", 32, torch.float32)
    for name, layers, dtype in trials:
        case = next(each for each in cases(Sizes(length=40, width=512, chunk=8, layers=layers)) if each.name == name)
        largest_error(case, torch.device("cuda"), dtype)
    return {}


def overlap_of_all_to_alls():
    """For each all-to-all in a compiled block's two passes, the number of matmuls between its start and its wait."""
    import torch
    from torch._inductor.utils import run_and_get_code

    from ncp.model import Labels, ModelConfig, new_model
    from ncp.model.context_parallel import RowPieces
    from ncp.model.sequence import WholeRows
    from ncp.train.distributed.ranks import join_ranks
    from ncp.train.distributed.sharding import compile_and_recompute

    null_gpu.fake_group(2)
    with join_ranks() as ranks:
        ranks.share_rows(2)
        model = new_model(ModelConfig(512, 256, 2, 512, 0, 0, 1, "none"), device="cuda", dtype=torch.bfloat16)
        compile_and_recompute(model, compiled=True, overlap=True)
        tokens = torch.zeros(1, 512, dtype=torch.int64, device="cuda")
        rows = RowPieces(WholeRows(512, tokens.device), ranks.piece)
        _, passes = run_and_get_code(lambda: model(tokens, Labels.of(tokens), 0.0, rows).head.backward())
    under_way = r"= torch\.ops\._c10d_functional\.all_to_all_single.*?^ *torch\.ops\._c10d_functional\.wait_tensor"
    spans = [re.findall(under_way, code, re.S | re.M) for code in passes]
    return {
        "matmuls": [[span.count("extern_kernels.mm(") for span in each] for each in spans],
        "checks_strides": all("assert_size_stride(" in code for code in passes),
    }


def post_mortem(folder):
    """The collectives in the flight recorder that a hung rank leaves behind."""
    import torch
    import torch.distributed as dist

    from ncp.train.distributed.post_mortem import write_post_mortem
    from ncp.train.distributed.ranks import join_ranks

    null_gpu.fake_group(2)
    with join_ranks() as ranks:
        dist.all_reduce(torch.zeros(4, device=ranks.device))
        write_post_mortem(Path(folder), 0)
    entries = pickle.loads(Path(folder, "nccl-0").read_bytes())["entries"]
    return {"recorded": [entry["profiling_name"].partition(":")[2] for entry in entries]}


def joined():
    import torch.distributed as dist

    from ncp.train.distributed.ranks import join_ranks

    with join_ranks(timeout_minutes=45) as ranks:
        options = [group._get_backend(ranks.device).options for group in (dist.group.WORLD, ranks.shard_group)]
        minutes = [each._timeout.total_seconds() / 60 for each in options]
        return {"backend": dist.get_backend(), "minutes": minutes, "cache": os.environ["TRITON_CACHE_DIR"]}


if __name__ == "__main__":
    sys.path.append(str(null_gpu.HERE.parent / "support"))
    found = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    print("\n" + json.dumps(dict(null_gpu.counts()) | found))
