"""Which tokenizer a recipe's shards come from, and that it is the same for them all."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...errors import InputError
from ..remote.storage import read_range
from ..tokenize.tokenizer import Tokenizer
from ..tokenize.tokenizer_files import is_hub_name, load_tokenizer, tokenizer_path
from .manifest import TOKENIZER_FILE, Manifest
from .parts import refuse_unlike_parts
from .shard import Shard

#: A shard made elsewhere records no tokenizer, but it ends with its EOS id, and these give it away.
KNOWN_EOS_IDS = {
    "openai-community/gpt2": 50256,
    "allenai/gpt-neox-olmo-dolma-v1_5": 50279,
    "allenai/dolma2-tokenizer": 100257,
    "meta-llama/Meta-Llama-3-8B": 128001,
    "Qwen/Qwen2.5-7B": 151643,
}


@dataclass(frozen=True)
class Vocabulary:
    size: int
    tokenizer: str | None
    eos_id: int | None
    #: `data.tokenizer`, if it is another than the one beside the shards. It may add tokens or a chat template.
    named: str | None = None
    #: The ids before each document. None for shards made elsewhere, which do not record them.
    start_ids: tuple[int, ...] | None = None

    def agreed_with(self, shards: Iterable[Shard]) -> "Vocabulary":
        """Refuse shards that end as another tokenizer's do; take the EOS id from them if it is unknown."""
        eos_id, witness = self.eos_id, self.tokenizer
        for shard in shards:
            if shard.last_id not in KNOWN_EOS_IDS.values() or shard.last_id == eos_id:
                continue
            if eos_id is not None:
                name = next(name for name, known in KNOWN_EOS_IDS.items() if known == shard.last_id)
                raise InputError(
                    f"shards from different tokenizers: {shard.path} ends with id {shard.last_id}, "
                    f"the EOS of {name}, but {witness} ends documents with {eos_id}"
                )
            eos_id, witness = shard.last_id, shard.path
        return replace(self, eos_id=eos_id)

    def refuse_other_start(self, of_model: Tokenizer | str | None) -> None:
        """Refuse shards from `ncp tokenize` whose documents do not begin as the model's prompts do."""
        if of_model is None or self.start_ids is None:
            return
        expected = () if isinstance(of_model, str) else of_model.document_start
        if expected != self.start_ids:
            name = of_model if isinstance(of_model, str) else of_model.name
            raise InputError(
                f"the model expects {_described(expected)} before each text, but the shards of {self.tokenizer} have "
                f"{_described(self.start_ids)}. Tokenize the text again with --tokenizer {name} "
                + ("--bos" if expected else "--no-bos")
            )

    def with_start_of(self, shard: Shard, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer of a model after training on these shards, of which this is the first.

        Shards made elsewhere cannot be made again, so the model takes a BOS if they begin with it, and else has none.
        """
        if self.start_ids is not None:
            return tokenizer
        expected = tokenizer.document_start
        start = expected
        if not expected and self.tokenizer and not is_hub_name(self.tokenizer):
            start = load_tokenizer(self.tokenizer).document_start
        if start and tuple(shard.read(0, len(start), self.size)) == start:
            return tokenizer.starting_with(start)
        return tokenizer.starting_with(()) if expected else tokenizer


def _described(start_ids: tuple[int, ...]) -> str:
    return f"a BOS (id {', '.join(map(str, start_ids))})" if start_ids else "no BOS"


def settle_vocabulary(named: str | None, manifests: dict[str, Manifest], vocab_size: int | None) -> Vocabulary:
    """From `data.tokenizer`, the manifests by folder, and `model.vocab_size`."""
    tokenizer, ids, eos_id = named, None, KNOWN_EOS_IDS.get(named or "")
    other, start_ids = None, None
    if manifests:
        folder, manifest = _common_manifest(manifests)
        other = None if named and is_hub_name(named) and named == manifest.settings.get("tokenizer") else named
        if other and load_tokenizer(other).difference(load_tokenizer(folder)):
            raise InputError(
                f"data.tokenizer is {named}, but {folder} comes from a different tokenizer; "
                "data.tokenizer=null takes the one beside the shards"
            )
        tokenizer, ids, eos_id = f"{folder}/{TOKENIZER_FILE}", manifest.vocab_size, manifest.eos_id
        start_ids = tuple(manifest.start_ids)
        read_range(tokenizer, 0, 1)  # Its absence would otherwise show only when the model is used.
    elif named and not is_hub_name(named):  # Training needs no tokenizer, so it does not wait for the Hub.
        loaded = load_tokenizer(named)
        tokenizer, ids, eos_id = tokenizer_path(named), loaded.size, loaded.eos_id
    size = vocab_size or ids
    if size is None:
        raise InputError("set model.vocab_size: these shards have no manifest from `ncp tokenize` to give it")
    if ids is not None and size < ids:
        raise InputError(f"model.vocab_size is {size:,}, but {tokenizer} has {ids:,} ids")
    return Vocabulary(size, tokenizer, eos_id, other, start_ids)


def _common_manifest(manifests: dict[str, Manifest]) -> tuple[str, Manifest]:
    refuse_unlike_parts(manifests)
    (folder, manifest), *others = manifests.items()
    for other_folder, other in others:
        if (other.tokenizer_digest, other.eos_id) != (manifest.tokenizer_digest, manifest.eos_id):
            raise InputError(
                f"{folder} and {other_folder} come from different tokenizers; tokenize the second with "
                f"--tokenizer {folder}/{TOKENIZER_FILE}"
            )
        if other.start_ids != manifest.start_ids:
            raise InputError(
                f"the documents of {folder} begin with {_described(tuple(manifest.start_ids))}, and those of "
                f"{other_folder} with {_described(tuple(other.start_ids))}; "
                f"tokenize the second with --tokenizer {folder}"
            )
    return folder, manifest
