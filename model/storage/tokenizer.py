"""The tokenizer of a stored model, and the check that another may stand in for it."""

from contextlib import suppress
from pathlib import Path

from ...data.config import DataConfig, is_remote
from ...data.shards.listing import find_manifests, training_files
from ...data.tokenize.tokenizer import Tokenizer
from ...data.tokenize.tokenizer_files import is_hub_name, load_tokenizer, with_eos
from ...errors import InputError
from ...settings import require
from .checkpoint import Checkpoint
from .loading import StoredModel

#: A checkpoint of version 1 records no EOS. Its release took the first of these that the vocabulary has.
_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


def tokenizer_of(stored: StoredModel) -> Tokenizer | None:
    if stored.tokenizer is None:
        return None
    if not isinstance(stored, Checkpoint):
        return load_tokenizer(stored.tokenizer)
    tokenizer = stored.load_tokenizer()
    if stored.manifest.tokenizer:  # only its name was kept, for shards made elsewhere
        return tokenizer.for_pretraining()
    if stored.manifest.version == 1:
        return _with_true_eos(tokenizer, stored).for_pretraining()
    history = stored.manifest.history
    if stored.manifest.version == 2 and not (history and history.inherited.since):
        # That version left a BOS declared for a model that was trained from scratch without one.
        return tokenizer.starting_with(tokenizer.start_ids)
    return tokenizer


def _with_true_eos(tokenizer: Tokenizer, stored: Checkpoint) -> Tokenizer:
    """Completes the bare tokenizer.json of version 1 from where its run took it, if that is still on this machine."""
    data = stored.data_config()
    if not data.pairs:
        for name in (
            *_shard_folders(data),
            data.tokenizer,
            stored.locate(stored.manifest.recipe["train"]["init_from"] or ""),
        ):
            if name and Path(name).exists():
                with suppress(InputError):
                    source = load_tokenizer(name)
                    if source.eos_id is not None and source.vocabulary_digest() == tokenizer.vocabulary_digest():
                        return source
    elif data.tokenizer and is_hub_name(data.tokenizer):
        return load_tokenizer(data.tokenizer)
    usual = [each for each in map(tokenizer.backend.token_to_id, _USUAL_EOS) if each is not None]
    return with_eos(tokenizer, usual[0]) if usual else tokenizer


def _shard_folders(data: DataConfig) -> list[str]:
    with suppress(InputError):
        if not data.has_remote_shards:
            files = (file for each in training_files(data).values() for file in each)
            return list(find_manifests(file for file in files if not is_remote(file)))
    return []


def model_tokenizer(stored: StoredModel, instead: str | None = None) -> Tokenizer:
    """`instead` is for a model that records none. Beside a recorded one, it must give a text the same ids."""
    tokenizer = own = tokenizer_of(stored)
    if instead is not None:
        tokenizer = load_tokenizer(instead)
        if own is not None:
            tokenizer = tokenizer.standing_in_for(own)
        elif isinstance(stored, Checkpoint):
            tokenizer = tokenizer.for_pretraining()
    if tokenizer is None:
        raise InputError(f"{stored.path} has no tokenizer: name the one that it was trained with by --tokenizer")
    ids, vocab = tokenizer.size, stored.config.vocab
    require(ids <= vocab, f"the tokenizer {tokenizer.name} has {ids:,} ids, but the model only {vocab:,}")
    return tokenizer
