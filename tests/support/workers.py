"""What tests run on each rank. New processes must be able to import it."""

import os
import resource
import signal
from itertools import count
from types import SimpleNamespace

import torch
import torch.distributed as dist
from runs import small_recipe
from torch.distributed.tensor import DTensor

from ncp.data.dataset import share
from ncp.data.shards import sources
from ncp.model.parameters import InitialWeights
from ncp.model.user_code import load_parts
from ncp.model.weights import build_empty
from ncp.train.config import TrainConfig
from ncp.train.distributed.node import allow_sockets
from ncp.train.distributed.ranks import join_ranks
from ncp.train.distributed.sharding import fill_shards, local, prepare
from ncp.train.loop import train
from ncp.train.micro_batches import Split, accumulate_gradients, micro_batch_rows, split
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
        loss, _ = accumulate_gradients(model, objective, Split(batches, counts), train_config, ranks)
        return loss, {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def gradients_of_batch(config, state, weights, batch, train_config):
    """The loss's terms and the gradients, with the batch shared out as the trainer does it."""
    load_parts(config)
    with join_ranks(train_config.shard_size) as ranks:
        ranks.share_rows(train_config.context_parallel)
        model, objective = sharded(config, rows_of(state), ranks, train_config), LanguageModelling(config, weights)
        own, sizes = batch[share(len(batch.tokens), *ranks.data_share)], micro_batch_rows(train_config, ranks.world)
        parts = split(own, *sizes, objective, ranks.piece, config.chunk)
        _, terms = accumulate_gradients(model, objective, parts.among(ranks.total(*parts.counts)), train_config, ranks)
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
