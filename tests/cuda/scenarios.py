"""What the tests run on the null GPU, each in a process of its own. A scenario returns what it saw, as JSON."""

import json
import os
import subprocess
import sys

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

    trainer.fill_shards = lambda *_: None  # drawing billions of first values takes minutes
    recipe = load_recipe(name, overrides)
    recipe.model = architecture_from_parent(recipe) or recipe.model
    if recipe.train.init_from and not os.path.exists(recipe.train.init_from):  # a later stage, without its parent
        recipe.train.init_from, recipe.train.init_with = None, "weights"
    *_, start, end = before_each_step(recipe, count, null_gpu.counts)
    plan = make_plan(recipe, world, card, 0.45)
    return {
        "step": {key: end[key] - start[key] for key in end},
        "graph_breaks": list(torch._dynamo.utils.counters["graph_break"]),
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "variants": _triton_variants(),
        "peak": torch.cuda.max_memory_allocated(),
        "planned": total(plan.memory),
        "fits": plan.fits,
        "micro_batches": [plan.micro_batches, plan.micro_batch_size],
    }


def command(*arguments):
    from ncp.launch.cli import app

    app(list(arguments), standalone_mode=False)
    return {}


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
