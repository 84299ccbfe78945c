"""The parts of a run, built from its origin, and what they do at one step."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ..data.corpus import Batch
from ..kernels.attention import attention_backend
from ..kernels.check import Sizes, check_kernels
from ..kernels.routes.ops import route_backend
from ..model.config import ModelConfig
from ..model.snapshot import OPTIMIZER, WEIGHTS
from .attention_stats import attention_stats
from .change import Change
from .checkpoint import Checkpointer
from .config import is_due
from .folder import RunFolder, write_whole
from .hardware import keep_freed_memory, peak_flops
from .optimizer import Optimizer
from .origin import Origin
from .passes import HeldOut, Split, accumulate_gradients, longest_first, micro_batch_rows, split, trimmed
from .ranks import Ranks
from .reporting import say
from .schedule import rate_factor
from .sharding import compute_dtype, fill_shards, prepare
from .task import task_of
from .tuning import settle


def kernel_sizes(model: ModelConfig) -> Sizes:
    """The run's own widths, on a short sequence that ends in the middle of a chunk."""
    segments = model.segments if model.has_concepts else 1
    length = 67 * model.chunk + 1
    return Sizes(
        2,
        length,
        model.width,
        model.chunk,
        3,
        segments,
        model.codes,
        min(model.vocab, 20_011),
        model.head_size,
    )


class Trainer:
    def __init__(self, origin: Origin, folder: RunFolder, ranks: Ranks) -> None:
        self.recipe, self.corpus, self.ranks = origin.recipe, origin.corpus, ranks
        self.step, self.seconds = origin.step, origin.seconds
        self.saved_step = origin.step
        recipe = self.recipe
        stored = origin.optimizer.manifest if origin.resumed and origin.optimizer else None
        self.config = config = settle(recipe, ranks, stored)
        self.dtype = compute_dtype(config, ranks.device)
        if ranks.device.type == "cpu":
            keep_freed_memory()
        elif config.kernels == "auto":
            with ranks.together():
                check_kernels(kernel_sizes(recipe.model), ranks.device, self.dtype)

        self.task, self.base = task_of(recipe), origin.base
        self.model: Any = self.task.model
        self.objective, self.flops_per_token = self.task.objective, self.task.flops_per_token
        prepare(self.model, ranks, config)
        self.optimizer = Optimizer(self.model, recipe.optim, ranks, self.dtype)
        with ranks.together():
            trained = origin.weights if origin.resumed else self.task.first_values(origin.weights)
            fill_shards(iter(self.optimizer.parameters.items()), trained.rows, ranks)
            if origin.base_weights is not None:
                frozen = (each for each in self.model.named_parameters() if not each[1].requires_grad)
                fill_shards(frozen, self.task.first_values(origin.base_weights).rows, ranks)
            if origin.optimizer is not None:
                fill_shards(self.optimizer.tensors(), partial(origin.optimizer.rows, kind=OPTIMIZER), ranks)
                self.optimizer.restore_scalars(origin.optimizer.manifest["optimizer"])
            is_file = origin.tokenizer is not None and Path(origin.tokenizer).is_file()
            tokenizer_file = Path(str(origin.tokenizer)).read_bytes() if is_file and ranks.is_leader else None
        self.tokenizer_name = None if is_file else origin.tokenizer
        self.checkpoints = Checkpointer(folder, recipe.checkpoint, ranks, tokenizer_file)

        self.held_out = HeldOut(self.corpus, self.objective, config, ranks)
        self.change = None
        if origin.before is not None:
            general = origin.general and {"general": HeldOut(origin.general, self.objective, config, ranks)}
            self.change = Change({"val": self.held_out, **(general or {})}, origin.before)
            if not origin.resumed:
                self.change.start(self.model)
        self.logged = self.step, self._tokens()
        self.peak_flops = ranks.total(peak_flops(ranks.device, self.dtype))[0]

    def announce(self, folder: RunFolder, resumed: bool) -> None:
        """For the first rank, once nothing can refuse the run any more."""
        recipe, ranks = self.recipe, self.ranks
        parameters = sum(each.numel() for each in self.model.parameters())
        trained = sum(each.numel() for each in self.optimizer.parameters.values())
        size = f"{parameters:,} parameters" + (f", {trained:,} of them trained" if trained < parameters else "")
        write_whole(folder.recipe, recipe.to_yaml())
        folder.forget_after(self.step if resumed else 0)
        folder.describe(
            parameters=parameters,
            flops_per_token=self.flops_per_token,
            held_out=self.corpus.held_out_identity(),
        )
        layout = f"{ranks.replicas} x {ranks.shards}" if ranks.replicas > 1 else str(ranks.world)
        passes, rows = micro_batch_rows(self.config, ranks.world)
        say(
            f"{recipe.run.name}: {size}; {'FSDP2' if isinstance(self.model, FSDPModule) else 'unsharded'} on {layout} "
            f"{ranks.device.type} rank(s) in {str(self.dtype).removeprefix('torch.')}; {passes} micro-batch(es) of "
            f"{rows}; {self._backends()}"
        )
        for line in self.corpus.summary(recipe.data_position(recipe.train.steps) + recipe.train.batch_size):
            say(line)
        for name in self.change.incomparable() if self.change else []:
            say(f"The `{name}` held-out set is not the one that the base was measured on, so it will show no change.")
        if resumed:
            say(f"Resuming from step {self.step}.")

    def _backends(self) -> str:
        model, device = self.recipe.model, self.ranks.device
        windowed = model.window is not None and model.window < self.recipe.data.seq_len - 1
        routes = "" if model.routes == "none" else f"routes by {route_backend(device, self.dtype).NAME}; "
        return f"{routes}attention by {attention_backend(device, self.dtype, model.head_size, windowed)}"

    def own_part(self, batch: Batch) -> Split:
        parts = split(longest_first(batch), *micro_batch_rows(self.config, self.ranks.world), self.objective)
        return parts if batch.responses is None else trimmed(parts, 2 * self.recipe.model.chunk)

    def train_on(self, parts: Split, before_last: Callable[[], None]) -> dict[str, Tensor]:
        """Takes the next step. Its measurements stay on the device, and nothing here waits for them."""
        self.step += 1
        loss, terms = accumulate_gradients(self.model, self.objective, parts, self.config, self.ranks, before_last)
        norm = self.optimizer.step(rate_factor(self.recipe, self.step), loss)
        self.sample = parts.micro_batches[0].split(1)[0]
        named = {f"loss/{name}": term for name, term in zip(self.objective.names, terms, strict=True)}
        return {"loss/total": loss, **named, "grad_norm": norm, "skipped_steps": self.optimizer.guard.skipped}

    def _tokens(self) -> int:
        recipe = self.recipe
        if not (recipe.data.pairs and self.step):
            return self.step * recipe.tokens_a_step
        return sum(self.corpus.tokens_by_source(recipe.data_position(self.step) + recipe.train.batch_size).values())

    def progress(self, tokens_per_s: float) -> dict[str, Any]:
        """The speed given is that of whole rows since the last call. The one reported leaves padding out."""
        recipe, (step, tokens) = self.recipe, self.logged
        self.logged = self.step, self._tokens()
        tokens_per_s *= (self.logged[1] - tokens) / ((self.step - step) * recipe.tokens_a_step)
        row = {
            "step": self.step,
            "tokens": self.logged[1],
            "lr": recipe.optim.lr * rate_factor(recipe, self.step),
            "tokens_per_s": tokens_per_s,
            "mfu": tokens_per_s * self.flops_per_token / self.peak_flops,
            "seconds": self.seconds,
        }
        if len(self.corpus.source_names) > 1:
            read = self.corpus.tokens_by_source(recipe.data_position(self.step) + recipe.train.batch_size)
            row |= {f"tokens/{name}": tokens for name, tokens in read.items()}
        if self.ranks.device.type == "cuda":
            row["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return row

    def inspections(self) -> list[Callable[[], dict[str, float]]]:
        """The slower measurements that are due at this step."""
        log, is_last = self.recipe.log, self.step == self.recipe.train.steps
        due: list[Callable[[], dict[str, float]]] = []
        validates = is_last or is_due(self.step, log.validate_every)
        if validates and self.change is not None:
            due.append(partial(self.change.measure, self.model))
        elif validates and self.held_out.windows:
            due.append(lambda: {f"val/{name}": value for name, value in self.held_out.losses(self.model).items()})
        if not self.task.inspected:
            return due
        has_donors = self.held_out.windows > 1 and not self.recipe.data.pairs  # a padded row has no concepts to lend
        if has_donors and (is_last or is_due(self.step, log.probe_every)):
            due.append(partial(self.held_out.probes, self.model))
        if is_due(self.step, log.attention_every):
            due.append(partial(attention_stats, self.model, self.objective, self.sample, self.ranks.device))
        return due

    def save(self) -> None:
        """Starts to save the present step, unless it is saved already."""
        if self.step == self.saved_step:
            return
        facts = {
            "recipe": self.recipe.sections(),
            "tokenizer": self.tokenizer_name,
            "data": self.corpus.identity(),
            "position": self.recipe.data_position(self.step),
            "seconds": self.seconds,
            "precision": {self.ranks.device.type: self.config.precision},
            "optimizer": self.optimizer.scalars(),
            **({"base": asdict(self.base)} if self.base else {}),
            **({"before": asdict(self.change.before)} if self.change else {}),
        }
        parts = {WEIGHTS: self.optimizer.parameters.items(), OPTIMIZER: self.optimizer.tensors()}
        self.checkpoints.save(self.step, parts, facts)
        self.saved_step = self.step
