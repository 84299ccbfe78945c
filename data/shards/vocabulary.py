"""Which tokenizer a recipe's shards come from, and that it is the same for them all."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...errors import InputError
from ..remote.storage import read_range
from ..tokenize.tokenizer_files import is_hub_name, load_tokenizer, tokenizer_path
from .manifest import TOKENIZER_FILE, Manifest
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


def settle_vocabulary(named: str | None, manifests: dict[str, Manifest], vocab_size: int | None) -> Vocabulary:
    """From `data.tokenizer`, the manifests by folder, and `model.vocab_size`."""
    tokenizer, ids, eos_id = named, None, KNOWN_EOS_IDS.get(named or "")
    other = None
    if manifests:
        folder, manifest = _common_manifest(manifests)
        other = None if named and is_hub_name(named) and named == manifest.settings.get("tokenizer") else named
        if other and load_tokenizer(other).difference(load_tokenizer(folder)):
            raise InputError(
                f"data.tokenizer is {named}, but {folder} comes from a different tokenizer; "
                "data.tokenizer=null takes the one beside the shards"
            )
        tokenizer, ids, eos_id = f"{folder}/{TOKENIZER_FILE}", manifest.vocab_size, manifest.eos_id
        read_range(tokenizer, 0, 1)  # Its absence would otherwise show only when the model is used.
    elif named and not is_hub_name(named):  # Training needs no tokenizer, so it does not wait for the Hub.
        loaded = load_tokenizer(named)
        tokenizer, ids, eos_id = tokenizer_path(named), loaded.size, loaded.eos_id
    size = vocab_size or ids
    if size is None:
        raise InputError("set model.vocab_size: these shards have no manifest from `ncp tokenize` to give it")
    if ids is not None and size < ids:
        raise InputError(f"model.vocab_size is {size:,}, but {tokenizer} has {ids:,} ids")
    return Vocabulary(size, tokenizer, eos_id, other)


def _common_manifest(manifests: dict[str, Manifest]) -> tuple[str, Manifest]:
    (folder, manifest), *others = manifests.items()
    for other_folder, other in others:
        if (other.tokenizer_digest, other.eos_id) != (manifest.tokenizer_digest, manifest.eos_id):
            raise InputError(
                f"{folder} and {other_folder} come from different tokenizers; tokenize the second with "
                f"--tokenizer {folder}/{TOKENIZER_FILE}"
            )
    return folder, manifest
