"""What tests run on each rank. New processes must be able to import it."""

import gc
import os
import resource
import signal
from itertools import count
from types import SimpleNamespace

import torch
import torch.distributed as dist
from runs import small_recipe
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ncp.data.dataset import share
from ncp.data.shards import sources
from ncp.model.parameters import InitialWeights
from ncp.model.user_code import load_parts
from ncp.model.weights import build_empty
from ncp.train import checkpoint, trainer
from ncp.train.config import TrainConfig
from ncp.train.distributed import sharding
from ncp.train.distributed.node import allow_sockets
from ncp.train.distributed.ranks import join_ranks
from ncp.train.distributed.sharding import fill_shards, local, prepare
from ncp.train.loop import train
from ncp.train.micro_batches import Split, accumulate_gradients, micro_batch_rows, split
from ncp.train.monitoring import pacing
from ncp.train.objective import LanguageModelling
from ncp.train.optim import muon
from ncp.train.optim.optimizer import Optimizer
from ncp.train.trainer import Trainer


def sharded(config, rows, ranks, train_config, frozen=()):
    model = build_empty(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    prepare(model, ranks, train_config)
    for parameter in model.parameters():
        local(parameter).fill_(torch.nan)
    fill_shards(model.named_parameters(), rows, ranks)
    return model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def rows_of(state):
    return lambda name, _, start, stop: state[name][start:stop]


def initial_weights(config, shard_size):
    with join_ranks(shard_size) as ranks:
        model = sharded(config, InitialWeights(build_empty(config), 7).rows, ranks, TrainConfig())
        return {name: whole(each) for name, each in model.named_parameters()}


def gradients(config, state, weights, batches_by_rank, train_config, frozen=()):
    with join_ranks(train_config.shard_size) as ranks:
        model = sharded(config, rows_of(state), ranks, train_config, frozen)
        objective, batches = LanguageModelling(config, weights), batches_by_rank[ranks.rank]
        counts = ranks.total(*map(sum, zip(*map(objective.counts, batches), strict=True)))
        loss, _ = accumulate_gradients(model, objective, Split(batches, counts), ranks)
        return loss, {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def gradients_of_batch(config, state, weights, batch, train_config):
    """The loss's terms and the gradients, with the batch shared out as the trainer does it."""
    load_parts(config)
    with join_ranks(train_config.shard_size) as ranks:
        ranks.share_rows(train_config.context_parallel)
        model, objective = sharded(config, rows_of(state), ranks, train_config), LanguageModelling(config, weights)
        own, sizes = batch[share(len(batch.tokens), *ranks.data_share)], micro_batch_rows(train_config, ranks.world)
        parts = split(own, *sizes, objective, ranks.piece, config.chunk)
        _, terms = accumulate_gradients(model, objective, parts.among(ranks.total(*parts.counts)), ranks)
        return terms, {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def optimise(config, state, optim_config, grads_by_step, shard_size):
    """Also returns how many matrices this rank orthogonalised."""
    counted, original = [], muon.orthogonalise
    muon.orthogonalise = lambda matrices: counted.append(len(matrices)) or original(matrices)
    with join_ranks(shard_size) as ranks:
        model = sharded(config, rows_of(state), ranks, TrainConfig())
        optimizer = Optimizer(model, optim_config, ranks, torch.float32)
        for grads in grads_by_step:
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            fill_shards(((name, p.grad) for name, p in model.named_parameters()), rows_of(grads), ranks)
            optimizer.step(1.0, torch.tensor(1.0))
        return {name: whole(each) for name, each in model.named_parameters()}, sum(counted)


def orthogonalise(matrices, scratch):
    with join_ranks() as ranks:
        shapes = [tuple(each.shape) for each in matrices]
        padded = [[*each.chunk(ranks.world), *[each[:0]] * ranks.world] for each in matrices]
        mine = [parts[ranks.rank].clone() for parts in padded]
        for hands in muon.deal(shapes, ranks.world, scratch):
            muon.orthogonalise_shards(hands, mine, shapes, ranks.shard_group, torch.float32)
        return mine


def train_recording_batches(shards, run_dir, changes):
    seen, original = [], Trainer.own_part
    Trainer.own_part = lambda self, batch: seen.append(batch.tokens.tolist()) or original(self, batch)
    train(small_recipe(shards, run_dir, changes))
    return seen


def train_as_if_too_large_to_scan(recipe):
    sources.READ_THROUGH_BYTES = 0
    return train(recipe)


def train_with_signal(recipe, rank, step, number=signal.SIGUSR1):
    original = Trainer.train_on

    def train_on(self, *arguments):
        if (self.ranks.rank, self.step + 1) == (rank, step):
            os.kill(os.getpid(), number)
        return original(self, *arguments)

    Trainer.train_on = train_on
    return train(recipe)


def limits_after_allowing(world, soft, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    allow_sockets(world)
    return resource.getrlimit(resource.RLIMIT_NOFILE)


def train_with_few_files(recipe):
    """There is room for what is open now, and for little more."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 4, hard))
    train(recipe)


def train_listing_host_events(recipe):
    """In order: each step's start and update, and each collective between the hosts as it is sent and awaited."""
    events, all_reduce, train_on, update = [], dist.all_reduce, Trainer.train_on, Optimizer.step

    def noted(tensor, *arguments, **options):
        work = all_reduce(tensor, *arguments, **options)
        if tensor.dtype != torch.float64:  # it would be on the GPU
            return work
        events.append("sent" if work else "blocked")
        return work and SimpleNamespace(wait=lambda: events.append("awaited") or work.wait())

    dist.all_reduce = noted
    for name in "all_gather_object", "broadcast_object_list", "barrier":
        setattr(dist, name, lambda *a, real=getattr(dist, name), **k: events.append("blocked") or real(*a, **k))  # noqa: B008
    Trainer.train_on = lambda self, *arguments: events.append(f"step {self.step + 1}") or train_on(self, *arguments)
    Optimizer.step = lambda *arguments: events.append("update") or update(*arguments)
    train(recipe)
    return events


def train_with_late_signal(recipe, rank, step):
    """The signal comes after the step's message has left."""
    update, steps = Optimizer.step, count(1)

    def signalled(self, *arguments):
        if (self.ranks.rank, next(steps)) == (rank, step):
            os.kill(os.getpid(), signal.SIGUSR1)
        return update(self, *arguments)

    Optimizer.step = signalled
    return train(recipe)


class _ListingCollectives(TorchDispatchMode):
    """Notes each of FSDP's collectives with the bytes of its whole tensor."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for word, kind in (
            ("allgather", "all-gather"),
            ("reduce_scatter", "reduce-scatter"),
            ("allreduce", "all-reduce"),
        ):
            if op.namespace == "c10d" and word in op.name():
                self.events.append((kind, max(each.nbytes for each in tree_leaves(args) if torch.is_tensor(each))))
        return op(*args, **(kwargs or {}))


def train_listing_collectives(recipes):
    """For each recipe, what FSDP does in the forward and backward passes of the last step. Each block is a unit."""
    sharding.UNIT_VALUES, events, found = 1, [], []
    accumulate, wait_for_unshard = trainer.accumulate_gradients, FSDPParamGroup.wait_for_unshard
    finalize = FSDPParamGroup.finalize_backward
    first = {"embed": "the embedding", "encoder.blocks.0": "the first block"}

    def listed(*arguments):
        events.clear()
        with _ListingCollectives(events):
            return accumulate(*arguments)

    def noting_gathers(group):
        if group._module_fqn in first and not group.is_unsharded and group._training_state.name == "FORWARD":
            events.append((f"gathered for {first[group._module_fqn]}", 0))
        wait_for_unshard(group)

    def noting_waits(group):
        events.extend([("wait for reductions", 0)] * (group._module_fqn == "embed"))
        finalize(group)

    trainer.accumulate_gradients = listed
    FSDPParamGroup.wait_for_unshard, FSDPParamGroup.finalize_backward = noting_gathers, noting_waits
    for recipe in recipes:
        train(recipe)
        found.append(list(events))
    return found


def train_listing_written_files(recipe):
    written, write_part = [], checkpoint._write_part
    checkpoint._write_part = lambda path, tensors: written.append(path.name) or write_part(path, tensors)
    train(recipe)
    return written


def train_listing_collections(recipe):
    """The steps at which the garbage collector ran, from the second step on. Rank 1 makes much more garbage."""
    pacing.YOUNG_EVERY, steps, collected, train_on = 2, [0], [], Trainer.train_on

    def littering(self, *arguments):
        steps.append(self.step + 1)
        for _ in range(5000 * self.ranks.rank):
            (cycle := []).append(cycle)
        return train_on(self, *arguments)

    Trainer.train_on = littering
    gc.callbacks.append(lambda phase, _: phase == "start" and collected.append(steps[-1]))
    train(recipe)
    return [step for step in collected if 1 < step < recipe.train.last_step], gc.isenabled()
