"""Adapting a trained model, and measuring what it gains on its new data and forgets of general text."""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from ...data.config import DataConfig
from ...data.dataset import Batch, DataSet, HeldOutSet, KeptTokenizer
from ...data.pairs.pairs import Pairs
from ...data.shards.corpus import Corpus, read_windows
from ...data.shards.sources import Window, open_held_out
from ...data.tokenize.tokenizer import Tokenizer
from ...data.tokenize.tokenizer_files import refuse_other_tokenizer
from ...errors import InputError
from ...model.storage.checkpoint import Checkpoint
from ...model.storage.loading import StoredModel
from ...model.storage.manifest import BaseLosses, Manifest
from ...model.weights import Weights
from ...settings import require
from ..datasets import changed_since, held_out_digest, inherited_by
from ..distributed.ranks import Ranks
from ..dotted_keys import described
from ..history import changed_keys
from ..monitoring.validation import Validator
from ..objective import LanguageModelling
from ..recipe import TrainRecipe
from .adaptation_methods import adaptation_flops, build_adapted, default_rates, first_values
from .on_base import TaskOnBase
from .pretraining import LanguageModelTask
from .task import Say


class Adaptation(TaskOnBase, LanguageModelTask):
    fixed_keys = ("adapt.method", "adapt.rank", "adapt.scale", "adapt.targets", "adapt.tokens")

    def __init__(self, recipe: TrainRecipe) -> None:
        super().__init__(recipe)
        self.model = build_adapted(recipe.model, recipe.adapt)
        self.objective = LanguageModelling(recipe.model, recipe.loss)
        self.flops_per_token = adaptation_flops(recipe.model, recipe.adapt, recipe.data.seq_len)

    @classmethod
    def for_branch(cls, recipe: TrainRecipe, dataset: DataSet) -> TrainRecipe:
        """Set the default learning rate from the base's size, and have LoRA train the data's special tokens."""
        adapt, optim = recipe.adapt, recipe.optim
        adapt = replace(adapt, method_lr=default_rates(recipe.model) | adapt.method_lr)
        if not recipe.is_stated("optim.lr"):
            optim = replace(optim, lr=adapt.method_lr[str(adapt.method)])
        if adapt.method == "lora":
            adapt = replace(adapt, tokens=sorted({*adapt.tokens, *_special_ids(dataset, recipe.data)}))
        return replace(recipe, adapt=adapt, optim=optim)

    @classmethod
    def for_resume(cls, recipe: TrainRecipe, stored: Checkpoint) -> TrainRecipe:
        """Keep the default learning rate and the trained tokens that the run began with."""
        adapt, optim, before = recipe.adapt, recipe.optim, TrainRecipe.from_sections(stored.manifest.recipe)
        if not recipe.is_stated("optim.lr") and adapt.method not in adapt.method_lr:
            optim = replace(optim, lr=before.optim.lr)
        tokens = before.adapt.tokens if set(adapt.tokens) <= set(before.adapt.tokens) else adapt.tokens
        adapt = replace(adapt, method_lr=before.adapt.method_lr | adapt.method_lr, tokens=tokens)
        return replace(recipe, adapt=adapt, optim=optim)

    @property
    def needs_base_later(self) -> bool:
        return self.freezes or self.recipe.adapt.has_benchmarks

    def first_values(self, weights: Weights) -> Weights:
        return first_values(self.model, self.recipe.run.seed, weights)

    def branch(self, parent: StoredModel, tokenizer: KeptTokenizer, ranks: Ranks, say: Say) -> None:
        super().branch(parent, tokenizer, ranks, say)
        self.before, self.is_new = BaseLosses(), True
        if isinstance(parent, Checkpoint) and parent.manifest.before:  # it was adapted before
            self.before = replace(_located(parent), losses={})
        elif isinstance(parent, Checkpoint):
            self.before = BaseLosses(
                asdict(parent.data_config()), held_out_digest(parent), inherited=inherited_by(parent)
            )
        self.general = ranks.from_leader(lambda: self._general_text(tokenizer, say))

    def resume(self, stored: Checkpoint, tokenizer: KeptTokenizer, ranks: Ranks, say: Say) -> None:
        super().resume(stored, tokenizer, ranks, say)
        self.before, self.is_new = _located(stored), False
        self.general = ranks.from_leader(lambda: self._general_text(tokenizer, say))
        changed = changed_keys(stored, self.recipe, ("adapt.general.*",))
        unasked = described({key: values for key, values in changed.items() if not self.recipe.is_typed(key)})
        is_measured = self.general and f"general/{self.general.held_out_identity()}" in self.before.losses
        with ranks.together():
            require(
                is_measured or not unasked,
                f"this command would change the text that forgetting is measured on: {'; '.join(unasked)}. "
                f"`ncp train {self.recipe.run.dir}` resumes the run as it was",
            )

    def _general_text(self, tokenizer: KeptTokenizer, say: Say) -> HeldOutSet | None:
        """What `adapt.general` names, or else the held-out text of the base's own run."""
        general, data, vocab = self.recipe.adapt.general, self.recipe.data, self.recipe.model.vocab
        if not general.windows:
            return None
        if not general.names_shards:
            try:
                return self._held_out_by_base()
            except InputError as error:
                say(f"Forgetting will not be measured: {error}. To measure it, name shards in adapt.general.paths.")
                return None
        try:
            opened = open_held_out(replace(data, held_out=general).absolute(), vocab)
        except InputError as error:
            raise InputError(f"adapt.general: {error}") from None
        refuse_other_tokenizer(tokenizer, opened.vocabulary.tokenizer)
        if self.is_new:  # a resumed run keeps the text that its base was measured on
            opened.vocabulary.refuse_other_start(tokenizer)
        windows = [Window(index, *place) for index, places in enumerate(opened.held_out.values()) for place in places]
        return HeldOutSet(list(opened.held_out), read_windows(windows, data.seq_len, vocab))

    def _held_out_by_base(self) -> HeldOutSet:
        if self.before.data is None:
            raise InputError("the base is not a run, so it has no held-out text")
        data = DataConfig.from_dict(self.before.data)
        require(not data.has_remote_shards, "the base's data is remote")  # nobody has asked this run to go there
        model = self.recipe.model
        corpus = Corpus(data, 0, model.vocab, chunk=model.chunk, inherited=self.before.inherited)
        require(self.before.held_out in (None, corpus.held_out_identity()), changed_since(data))
        whole = corpus.held_out(0, 1)
        require(len(whole.tokens), "the base's run held nothing out")
        some = whole[:: -(-len(whole.tokens) // self.recipe.adapt.general.windows)]
        cut = np.s_[:, : self.recipe.data.seq_len]
        batch = Batch(some.tokens[cut], some.sources, real=None if some.real is None else some.real[cut])
        return HeldOutSet(corpus.held_out_names, batch)

    def begin(self, held_out: Validator, validator_of: Callable[[HeldOutSet], Validator], say: Say) -> None:
        super().begin(held_out, validator_of, say)
        sets = {"val": held_out, "general": self.general and validator_of(self.general)}
        #: By their names in the metrics.
        self.sets = {name: each for name, each in sets.items() if each and each.windows}
        for name, each in self.sets.items():
            key = f"{name}/{each.identity}"
            if self.is_new:  # before the first step, every method's model is the base
                losses = each.losses(self.model).items()
                self.before.losses[key] = {term: value for term, value in losses if term.split("/")[0] == "ntp"}
            elif key not in self.before.losses:
                say(f"The `{name}` held-out set is not the one that the base was measured on, so it shows no change.")

    def validate(self) -> dict[str, float]:
        row: dict[str, float] = {}
        for name, each in self.sets.items():
            now, then = each.losses(self.model), self.before.losses.get(f"{name}/{each.identity}", {})
            row |= {f"{name}/{key}": value for key, value in now.items()}
            row |= {f"change/{name}/{key}": now[key] - then[key] for key in then if key in now}
        return row

    def add_to(self, manifest: Manifest) -> Manifest:
        return replace(super().add_to(manifest), before=self.before)


def _special_ids(dataset: DataSet, config: DataConfig) -> list[int]:
    """Return the added tokens that pairs hold, or the ids that begin and end the documents of shards."""
    if isinstance(dataset, Pairs):
        return dataset.added_ids()
    assert isinstance(dataset, Corpus)
    own = dataset.tokenizer_to_keep(None)
    ids = (*own.document_start, own.eos_id) if isinstance(own, Tokenizer) else (dataset.eos_id,)
    return [each for each in (*ids, config.eos_id) if each is not None]


def _located(stored: Checkpoint) -> BaseLosses:
    """With the base's data where it is now."""
    before = stored.manifest.before
    assert before is not None
    return replace(before, data=before.data and asdict(DataConfig.from_dict(before.data).located(stored.locate)))
