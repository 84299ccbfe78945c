"""The parts of a run, and what they do at one step."""

import gc
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ..data.dataset import Batch
from ..data.shards.manifest import digest
from ..data.tokenize.tokenizer import Tokenizer
from ..files import write_files
from ..kernels import flash
from ..kernels.attention import attention_backend, flash_generation
from ..kernels.check import Sizes, check_kernels
from ..kernels.routes.ops import route_backend
from ..model.config import ModelConfig
from ..model.cost import flops_per_token
from ..model.storage.checkpoint import OPTIMIZER, WEIGHTS
from ..model.storage.manifest import Manifest
from ..model.user_code import code_files
from .causality import refuse_looking_ahead, refuse_mixing_positions
from .checkpoint import Checkpointer, set_aside
from .config import is_due
from .distributed.fitting import as_typed
from .distributed.float8 import use_float8
from .distributed.hardware import describe_job, keep_freed_memory, peak_flops
from .distributed.ranks import Ranks
from .distributed.sharding import compute_dtype, fill_shards, prepare, whole_copy
from .distributed.tuning import resolve_arithmetic, resolve_layout
from .dotted_keys import described
from .folder import FORMAT_VERSION, RunFolder
from .masking import MaskTally
from .micro_batches import Split, accumulate_gradients, micro_batch_rows, packed, split, trimmed
from .monitoring.reporting import say
from .monitoring.validation import Validator
from .optim.optimizer import Optimizer
from .optim.schedule import lr_factor
from .start import Start
from .tasks.task import Measurement


def kernel_sizes(model: ModelConfig, packed: bool = False) -> Sizes:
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
        model.heads // model.key_value_heads,
        packed,
    )


class Trainer:
    def __init__(self, start: Start, folder: RunFolder, ranks: Ranks) -> None:
        self.recipe, self.task, self.dataset, self.ranks = start.recipe, start.task, start.dataset, ranks
        self.step, self.tokens, self.seconds = start.step, start.tokens, start.seconds
        self.masks = MaskTally(self.recipe, self.dataset, start.masked)
        self.saved_step, self.logged = self.step, (self.tokens, self.masks.spared, self.seconds)
        recipe, task = self.recipe, self.task
        resolved = resolve_arithmetic(recipe, ranks, start.resumed.manifest if start.resumed else None)
        self.dtype = compute_dtype(resolved.train, ranks.device)
        if ranks.device.type == "cpu":
            keep_freed_memory()
        elif recipe.train.kernels == "auto":
            with ranks.together():
                check_kernels(kernel_sizes(recipe.model, recipe.data.mask_documents), ranks.device, self.dtype)
        # The estimate of memory is too high for frozen weights, and a run that has saved has fitted before.
        self.config = config = resolve_layout(resolved, ranks, must_fit=not (task.freezes or start.resumed))
        chose_to_compile = ranks.device.type == "cpu" and config.compile and recipe.train.compile is None
        job = describe_job(ranks.device, ranks.world) + (", compiled" if chose_to_compile else "")
        self.history, self.lineage = start.history.on(job), start.lineage

        self.model: Any = task.model
        self.objective = task.objective
        with ranks.together():
            if config.float8:
                use_float8(self.model, ranks.device)
        prepare(self.model, ranks, config)
        self.optimizer = Optimizer(self.model, recipe.optim, ranks, self.dtype)
        with ranks.together():
            fill_shards(iter(self.optimizer.parameters.items()), start.weights.rows, ranks)
            if task.frozen_values is not None:
                frozen = (each for each in self.model.named_parameters() if not each[1].requires_grad)
                fill_shards(frozen, task.frozen_values.rows, ranks)
                task.frozen_values = None  # and with them the files that they have open
            if start.optimizer is not None:
                # The state of a parameter that a branch adds starts at zero.
                held = (each for each in self.optimizer.tensors() if start.optimizer.holds(each[0].partition("/")[0]))
                fill_shards(held, partial(start.optimizer.rows, kind=OPTIMIZER), ranks)
                self.optimizer.restore_scalars(start.optimizer.manifest.optimizer)
        tokenizer = start.tokenizer
        self.tokenizer_name = tokenizer if isinstance(tokenizer, str) else None
        files = tokenizer.files() if isinstance(tokenizer, Tokenizer) and ranks.is_leader else {}
        self.checkpoints = Checkpointer(folder, recipe, ranks, files | code_files(recipe.model))
        if recipe.model.without_added_losses().parts and not task.freezes:
            refuse_looking_ahead(self.model, recipe.model, self.dtype, ranks)
        if (
            recipe.model.without_added_losses().parts
            and (recipe.data.mask_documents or ranks.piece)
            and not recipe.draft.layers
        ):
            refuse_mixing_positions(self.model, recipe, self.dtype, ranks)

        self.scorer = recipe.scorer(ranks, tokenizer, start.resumed is not None)
        validator_of = partial(
            Validator, objective=self.objective, config=config, ranks=ranks, chunk=recipe.model.chunk
        )
        self.held_out = validator_of(self.dataset)
        task.begin(self.held_out, validator_of, say if ranks.is_leader else lambda _: None)
        self.peak_flops = ranks.total(peak_flops(ranks.device, self.dtype))[0]

    def announce(self, folder: RunFolder, start: Start) -> None:
        """For the first rank, once nothing can refuse the run any more."""
        recipe, ranks = self.recipe, self.ranks
        parameters = sum(each.numel() for each in self.model.parameters())
        trained = sum(each.numel() for each in self.optimizer.parameters.values())
        size = f"{parameters:,} parameters" + (f", {trained:,} of them trained" if trained < parameters else "")
        folder.lock.sign()
        for path in start.damaged:
            say(f"{path} was moved to {set_aside(path)}.")
        write_files(folder.code, code_files(recipe.model))
        folder.write_recipe(recipe.to_yaml())
        folder.keep_remote_facts(self.dataset.remote_facts)
        folder.forget_after(self.step if start.resumed else 0)
        folder.describe(
            version=FORMAT_VERSION,
            parameters=parameters,
            flops_per_token=self.task.flops_per_token,
            held_out=self.held_out.identity,
            data=digest(self.dataset.identity() | {"run.seed": ""}),
            history=asdict(self.history),
            failure=None,
            error=None,
        )
        layout = f"{ranks.replicas} x {ranks.shards}" if ranks.replicas > 1 else str(ranks.world)
        micro_batches, rows = micro_batch_rows(self.config, ranks.world)
        pieces = f", each sequence on {ranks.piece.degree} ranks" if ranks.piece else ""
        emulated = " (emulated)" * (ranks.device.type == "cpu")
        precision = str(self.dtype).removeprefix("torch.") + f" with float8{emulated}" * self.config.float8
        say(
            f"{recipe.run.name}: {size}; {'FSDP2' if isinstance(self.model, FSDPModule) else 'unsharded'} on {layout} "
            f"{ranks.device.type} rank(s) in {precision}; "
            f"{micro_batches} micro-batch(es) of {rows}{pieces}; {self._backends()}"
        )
        if ranks.shards > 1:
            say(f"The layout is {as_typed({'shard_size': ranks.shards, 'reshard': self.config.reshard})}.")
        for line in self._attention_advice():
            say(line)
        for line in self.dataset.summary(recipe.data_position(recipe.train.steps) + recipe.train.batch_size):
            say(line)
        for line in flops_per_token(recipe.model, recipe.data.seq_len).caveats if recipe.model.parts else []:
            say(line)
        idle = {} if start.resumed else recipe.idle_keys()
        for key in (key for key in recipe.settings() if not (recipe.train.init_from and key.startswith("model."))):
            if (reasons := [idle[each] for each in idle if key.startswith(each)]) and recipe.is_typed(key):
                say(f"{key} has no effect, as {reasons[0]}.")
        if start.resumed:
            say(f"Resuming from step {self.step}.")
        changes = {each.key: (each.before, each.after) for each in self.history.changes if each.step == self.step}
        for line in described(changes):
            say(f"From here on: {line}.")
        if (rewarm := self.history.rewarm) and rewarm.step == self.step and rewarm.share < 1:
            say(f"The learning rate climbs back to its new schedule over {rewarm.steps:,} steps.")

    def _backends(self) -> str:
        model, device, windowed = self.recipe.model, self.ranks.device, self.recipe.has_windows
        routes = "" if model.routes == "none" else f"routes by {route_backend(device, self.dtype).NAME}; "
        backend = attention_backend(device, self.dtype, model.head_size, windowed, self.recipe.data.mask_documents)
        return f"{'compiled' if self.config.compile else 'not compiled'}; {routes}attention by {backend}"

    def _attention_advice(self) -> list[str]:
        model, data = self.recipe.model, self.recipe.data
        generation = flash_generation(self.ranks.device, self.dtype, model.head_size)
        if not generation or self.config.kernels == "torch":
            return []
        return flash.advice(generation, model.head_size, self.recipe.has_windows or data.mask_documents)

    def own_part(self, batch: Batch) -> Split:
        recipe, ranks, chunk = self.recipe, self.ranks, self.recipe.model.chunk
        parts = split(
            batch.longest_first(), *micro_batch_rows(self.config, ranks.world), self.objective, ranks.piece, chunk
        )
        micro_batches = parts.micro_batches
        if batch.is_padded:
            micro_batches = [trimmed(each, chunk) for each in micro_batches]
        if batch.is_padded and recipe.data.mask_documents and self.task.packs_pairs:
            most = parts.micro_batches[0].tokens.numel() if self.config.compiles_on(ranks.device.type) else None
            micro_batches = [packed(each, chunk, most) for each in micro_batches]
        return Split(micro_batches, parts.counts, self.masks.counts(batch if ranks.counts_rows else None))

    def train_on(self, parts: Split, before_last: Callable[[], None]) -> dict[str, Tensor]:
        """Takes the next step. Its measurements stay on the device, and nothing here waits for them."""
        self.step += 1
        if self.recipe.model.parts:  # so that what they draw is the same after a resume
            torch.manual_seed(int(digest([self.recipe.run.seed, self.step, self.ranks.rank]), 16))
        self.tokens += self.dataset.tokens_in(self.recipe.data_position(self.step), self.config.batch_size)
        self.tokens -= self.masks.add(parts.masked)
        loss, terms = accumulate_gradients(self.model, self.objective, parts, self.ranks, before_last)
        factor = lr_factor(self.recipe, self.step, self.history.rewarm)
        norm = self.optimizer.step(factor, loss, self.task.lr_multipliers(self.step))
        self.sample = parts.micro_batches[0].split(1)[0]
        named = {f"loss/{name}": term for name, term in zip(self.objective.names, terms, strict=True)}
        return {"loss/total": loss, **named, "grad_norm": norm, "skipped_steps": self.optimizer.guard.skipped}

    @property
    def flops_per_token(self) -> float:
        """The mean of the run so far."""
        return self.task.flops_per_token * (1 - self.masks.spared / max(self.tokens, 1))

    def progress(self) -> dict[str, Any]:
        """The speed is that since the last call."""
        recipe, before = self.recipe, self.logged
        self.logged = self.tokens, self.masks.spared, self.seconds
        tokens, spared, seconds = (now - then for now, then in zip(self.logged, before, strict=True))
        row = {
            "step": self.step,
            "tokens": self.tokens,
            "lr": recipe.optim.lr * lr_factor(recipe, self.step, self.history.rewarm),
            "tokens_per_s": tokens / seconds,
            "mfu": (tokens - spared) / seconds * self.task.flops_per_token / self.peak_flops,
            "seconds": self.seconds,
        }
        if len(self.dataset.source_names) > 1:
            read = self.dataset.tokens_read(recipe.data_position(self.step) + recipe.train.batch_size)
            row |= {f"tokens/{name}": count - self.masks.displaced(name) for name, count in read.items()}
        if self.masks.so_far is not None:
            row |= {
                "displaced_tokens": sum(self.masks.so_far.displaced.values()),
                "flops_per_token": self.flops_per_token,
            }
        if self.ranks.device.type == "cuda":
            row["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return row

    def measurements(self) -> list[Measurement]:
        """The slower ones that are due at this step."""
        validates = self.step == self.recipe.train.steps or is_due(self.step, self.recipe.log.validate_every)
        return [*[self.task.validate] * validates, *self.task.inspections(self.step, self.sample)]

    @property
    def scores_are_due(self) -> bool:
        is_last = self.step == self.recipe.train.steps
        return self.scorer is not None and (is_last or is_due(self.step, self.recipe.eval.every))

    def scores(self, is_stopping: Callable[[], bool]) -> dict[str, float]:
        """On a copy of the model, whole on each rank, which benchmarks can give rows of any shape."""
        assert self.scorer is not None
        copy = partial(whole_copy, self.model, type(self.task)(self.recipe).model, self.dtype, self.ranks)
        try:
            return self.scorer(copy, max(self.recipe.data.seq_len, self.history.context), is_stopping)
        finally:
            del copy
            gc.collect()
            torch.cuda.empty_cache()

    def save(self) -> None:
        """Starts to save the present step, unless it is saved already."""
        if self.step == self.saved_step:
            return
        manifest = Manifest(
            step=self.step,
            shards=self.ranks.shards,
            recipe=self.recipe.sections(),
            data=self.dataset.identity(),
            position=self.recipe.data_position(self.step),
            seconds=self.seconds,
            optimizer=self.optimizer.scalars(),
            tokenizer=self.tokenizer_name,
            precision={self.ranks.device.type: self.config.precision},
            compiled=bool(self.config.compile),
            tokens=self.tokens,
            flops_per_token=self.flops_per_token,
            masked=self.masks.so_far,
            held_out=self.held_out.identity,
            history=self.history,
            lineage=self.lineage,
            consumed=self.dataset.consumed(self.recipe.data_position(self.step) + self.config.batch_size),
        )
        parts = {WEIGHTS: self.optimizer.parameters.items(), OPTIMIZER: self.optimizer.tensors()}
        self.checkpoints.save(self.task.add_to(manifest), parts)
        self.saved_step = self.step
