"""A tokenizer with all that belongs to it. Every conversion between text and ids goes through here."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import InputError
from ...files import write_files
from ..shards.manifest import TOKENIZER_FILE, digest

if TYPE_CHECKING:
    from tokenizers import Tokenizer as Backend

CONFIG_FILE, GENERATION_FILE = "tokenizer_config.json", "generation_config.json"
#: The class of transformers that takes tokenizer.json as it is, where a model's own class may rebuild it.
GENERIC_CLASS = "PreTrainedTokenizerFast"
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
#: Tokenizers with one vocabulary may still normalise or split text in different ways, which this brings out.
_PROBE = "The kettle's 1234 LIDS,  e.g.\tf(x_1) == [2.5];\n\n Señor Ｘ ﬁ 日本語 мир 🙂"  # noqa: RUF001

# GPT-2's byte-level alphabet: a printable byte stands for itself, and the others follow from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def new_backend(definition: str, special_as_text: bool) -> "Backend":
    from tokenizers import Tokenizer as Backend

    backend = Backend.from_str(definition)
    backend.encode_special_tokens = special_as_text
    return backend


_shared_backend = lru_cache(maxsize=8)(new_backend)


@dataclass(frozen=True)
class Tokenizer:
    """A vocabulary with its special tokens, stop ids and chat template. `load_tokenizer` reads one."""

    #: Where it came from, for messages.
    name: str = field(compare=False)
    #: The text of its tokenizer.json, in which every special token is marked as one.
    definition: str = field(repr=False)
    #: Special tokens by their names in transformers, such as `eos_token` and `pad_token`.
    roles: dict[str, str] = field(default_factory=dict)
    #: Ids beside EOS at which generation ends.
    other_stop_ids: tuple[int, ...] = ()
    #: What the model expects before every document and prompt, such as Llama's BOS.
    start_ids: tuple[int, ...] = ()
    #: Whether a special token's string in a prompt is that token. In a document it never is.
    special_in_prompts: bool = False
    #: What transformers alone uses of tokenizer_config.json, such as the chat template.
    serving: dict[str, Any] = field(default_factory=dict, repr=False)
    #: How the makers of a model from elsewhere want it sampled, from generation_config.json. Exports pass it on.
    sampling: dict[str, Any] = field(default_factory=dict, repr=False)
    #: Whether it was read from the folder of a model or of shards, so that `start_ids` say how a model reads text.
    is_in_use: bool = field(default=False, compare=False, repr=False)

    @property
    def backend(self) -> "Backend":
        """The library's tokenizer, which reads special tokens' strings as text."""
        return _shared_backend(self.definition, True)

    @cached_property
    def size(self) -> int:
        """One more than the largest id, which is more than the number of tokens where ids are left unused."""
        return max(self.backend.get_vocab().values(), default=-1) + 1

    @cached_property
    def added(self) -> dict[int, Any]:
        return self.backend.get_added_tokens_decoder()

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(index for index, token in self.added.items() if token.special)

    @cached_property
    def unknown_id(self) -> int | None:
        """What stands for text that the vocabulary lacks."""
        model = json.loads(self.definition)["model"]
        return self.backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def token(self, index: int) -> str:
        """Return a token's string as declared. For an added token, the library's `id_to_token` may normalise it."""
        return self.added[index].content if index in self.added else self.backend.id_to_token(index) or ""

    def id_of(self, role: str) -> int | None:
        return self.backend.token_to_id(self.roles[role]) if role in self.roles else None

    @cached_property
    def eos_id(self) -> int | None:
        return self.id_of("eos_token")

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(each for each in (self.eos_id, *self.other_stop_ids) if each is not None))

    @property
    def empty_prompt(self) -> list[int]:
        """Return the ids that a text's first token is predicted from: as in lm-eval, the BOS or else the EOS."""
        if self.start_ids:
            return list(self.start_ids)
        prefix = self.id_of("bos_token") if "bos_token" in self.roles else self.eos_id
        if prefix is None:
            raise InputError(f"a text needs a token before its first, and {self.name} has no EOS to start from")
        return [prefix]

    @property
    def document_start(self) -> tuple[int, ...]:
        """Return the ids that shards need before each document. A BOS that is also the EOS is there already."""
        return () if self.start_ids == (self.eos_id,) else self.start_ids

    def for_pretraining(self, start_ids: Sequence[int] = ()) -> "Tokenizer":
        """Return the tokenizer of a new model that is trained on documents which begin with `start_ids`."""
        return replace(self.starting_with(start_ids), sampling={}, special_in_prompts="chat_template" in self.serving)

    def starting_with(self, start_ids: Sequence[int]) -> "Tokenizer":
        """Return a copy that puts these ids before every text.

        Without any, it declares no BOS other than its EOS, since lm-eval and transformers would start a text from it.
        """
        bos = self.roles.get("bos_token")
        if start_ids:
            bos = bos or self.token(start_ids[0])
        elif self.id_of("bos_token") != self.eos_id:
            bos = None
        return replace(self._with_bos(bos), start_ids=tuple(start_ids))

    def _with_bos(self, bos: str | None) -> "Tokenizer":
        """Return a copy that declares this BOS, and whose chat templates still write the text that they wrote."""
        old = self.roles.get("bos_token")
        if bos == old:
            return self

        def pinned(template: Any) -> Any:
            if isinstance(template, list):
                return [each | {"template": pinned(each["template"])} for each in template]
            definition = f"{{% set bos_token = {json.dumps(old, ensure_ascii=False)} %}}"
            return definition + template if old and "bos_token" in template else template

        roles = {role: token for role, token in (self.roles | {"bos_token": bos}).items() if token}
        serving = {key: pinned(value) if key == "chat_template" else value for key, value in self.serving.items()}
        return replace(self, roles=roles, serving=serving)

    def stopping_at(self, ids: Iterable[int | None]) -> "Tokenizer":
        more = [each for each in ids if each is not None and each not in self.stop_ids]
        return replace(self, other_stop_ids=(*self.other_stop_ids, *more))

    def encode(self, document: str) -> list[int]:
        return self.backend.encode(document, add_special_tokens=False).ids

    def encode_prompt(self, prompt: str) -> list[int]:
        """Return the ids that an export's `AutoTokenizer` gives, but with no second BOS if the prompt has its own."""
        backend = _shared_backend(self.definition, not self.special_in_prompts)
        return with_start(self.start_ids, backend.encode(prompt, add_special_tokens=False).ids)

    def spell(self, tokens: Iterable[int], previous: int | None = None) -> Iterator[bytes]:
        """Each token's bytes, even where they are part of a character. `previous` is None at a text's start."""
        at_start, after_added = self._adds_space
        for token in tokens:
            opens = previous is None or previous == self.eos_id or previous in self.start_ids
            has_added_space = at_start if opens else after_added and previous in self.added
            yield self._bytes(token).removeprefix(b" ") if has_added_space else self._bytes(token)
            previous = token

    def is_space(self, token: int) -> bool:
        """Return True if the token is white space and does not end generation."""
        return self._bytes(token).isspace() and token not in self.stop_ids

    def stream(self, tokens: Iterable[int], previous: int | None = None) -> Iterator[str]:
        """The text of tokens as they come. A character that spans several is held back until it is whole.

        The library's DecodeStream fails on bytes that are not UTF-8, which a model is free to write.
        """
        return codecs.iterdecode(self.spell(tokens, previous), "utf-8", errors="replace")

    def decode(self, tokens: Iterable[int], previous: int | None = None) -> str:
        return "".join(self.stream(tokens, previous))

    @cached_property
    def _adds_space(self) -> tuple[bool, bool]:
        """Whether encoding puts a space of its own at a text's start, and after an added token."""
        marks = [token.content for token in self.added.values()][:1]
        after = _shared_backend(self.definition, False).encode("a".join(["", *marks, ""]), add_special_tokens=False)
        ordinary = [index for index in after.ids if index not in self.added]
        at_start, later = (b"".join(map(self._bytes, ids)) for ids in (self.encode("a"), ordinary))
        return at_start.startswith(b" "), b" " in later[1:]

    @cached_property
    def _decoder_kinds(self) -> list[str]:
        return re.findall(r'"type": "(\w+)"', json.dumps(json.loads(self.definition)["decoder"]))

    @cached_property
    def _spellings(self) -> dict[int, bytes]:
        return {index: token.content.encode() for index, token in self.added.items()}

    def _bytes(self, token: int) -> bytes:
        """As in the middle of a text."""
        if token not in self._spellings:
            piece = self.backend.id_to_token(token) or ""  # a model may have more ids than its tokenizer
            if "ByteFallback" in self._decoder_kinds and (byte := BYTE_TOKEN.fullmatch(piece)):
                spelling = bytes.fromhex(byte[1])
            elif "ByteLevel" in self._decoder_kinds and set(piece) <= _BYTE_OF_LETTER.keys():
                spelling = bytes(map(_BYTE_OF_LETTER.__getitem__, piece))
            else:  # after another token, since a decoder treats the first one differently
                first = self.encode("a")[-1:] or [0]
                alone, joined = self.backend.decode_batch([first, [*first, token]], skip_special_tokens=False)
                spelling = joined[len(alone) :].encode()
            self._spellings[token] = spelling
        return self._spellings[token]

    def vocabulary_digest(self) -> str:
        """Equal for tokenizers whose ids mean the same, however their files are written."""
        return digest(self.backend.get_vocab())

    def difference(self, other: "Tokenizer") -> str | None:
        """Why a model of one cannot read the other's ids. Added tokens may have been renamed, as for chat."""
        if self.definition == other.definition:
            return None
        added = self.added.keys() | other.added.keys()
        ours, theirs = (
            {index: piece for piece, index in each.backend.get_vocab().items() if index not in added}
            for each in (self, other)
        )
        if ours != theirs:
            index = min(index for index in ours | theirs if ours.get(index) != theirs.get(index))
            return f"id {index} is {ours.get(index)!r} in one and {theirs.get(index)!r} in the other"
        if self.encode(_PROBE) != other.encode(_PROBE):
            return "they have the same vocabulary, but give a text different ids"
        return None

    def standing_in_for(self, own: "Tokenizer") -> "Tokenizer":
        """Return this one's special tokens and chat template for a model that was trained with `own`, and its BOS."""
        if difference := own.difference(self):
            raise InputError(f"the model was trained with the tokenizer {own.name}, not with {self.name}: {difference}")
        special_in_prompts = own.special_in_prompts or "chat_template" in self.serving
        bos_id = own.id_of("bos_token")
        bos = None if bos_id is None else self.token(bos_id)
        changed = replace(self, roles=own.roles) if self.eos_id is None else self._with_bos(bos or None)
        changed = replace(
            changed, start_ids=own.start_ids, special_in_prompts=special_in_prompts, sampling=own.sampling
        )
        return changed.stopping_at(own.stop_ids)

    def extended_by(self, other: "Tokenizer", takes_template: bool = False) -> "Tokenizer":
        """For a model that goes on to read the other's ids, and so gains its added tokens, or a first chat template."""
        in_text = {index: token.content for index, token in other.added.items() if not token.special}
        has_new_tokens = other.size > self.size or any(self.token(i) != in_text[i] for i in in_text)
        has_new_template = "chat_template" in other.serving and (takes_template or "chat_template" not in self.serving)
        if not (has_new_tokens or has_new_template):
            return self
        return replace(other.standing_in_for(self), serving=self.serving | other.serving)

    @property
    def splits_as_qwen(self) -> bool:
        """Beside a model of type `qwen2`, transformers reads any vocabulary with Qwen's way of splitting text."""
        parts = json.loads(self.definition)
        return parts["normalizer"] == {"type": "NFC"} and r"\\p{L}+|\\p{N}| ?" in json.dumps(parts["pre_tokenizer"])

    def token_ids(self) -> dict[str, Any]:
        """As config.json and generation_config.json state them."""
        stops = list(self.stop_ids)
        return {
            "bos_token_id": self.sampling.get("bos_token_id", self.id_of("bos_token")),
            "eos_token_id": stops if len(stops) > 1 else next(iter(stops), None),
            "pad_token_id": self.id_of("pad_token"),
        }

    def files(self) -> dict[str, bytes]:
        """What `load_tokenizer` and transformers' `AutoTokenizer` read it from."""
        config = {
            "tokenizer_class": GENERIC_CLASS,
            **self.roles,
            **self.serving,
            "split_special_tokens": not self.special_in_prompts,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        backend = new_backend(self.definition, False)
        backend.post_processor = _prepending(backend, self.start_ids)
        return {
            TOKENIZER_FILE: backend.to_str().encode(),
            CONFIG_FILE: json.dumps(config, indent=2).encode(),
            GENERATION_FILE: json.dumps(self.token_ids() | self.sampling, indent=2).encode(),
        }

    def save(self, folder: Path) -> None:
        write_files(folder, self.files())


def _prepending(backend: "Backend", ids: Sequence[int]) -> Any:
    from tokenizers.processors import TemplateProcessing

    start = {"id": "start", "ids": list(ids), "tokens": [backend.id_to_token(each) for each in ids]}
    return TemplateProcessing("start $A", "start $A start:1 $B:1", [start]) if ids else None


def with_start(start_ids: Sequence[int], ids: list[int]) -> list[int]:
    """Put `start_ids` before the ids, unless they begin with them, as the text of a chat template may."""
    return ids if ids[: len(start_ids)] == list(start_ids) else [*start_ids, *ids]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many ids both start with. A text's last tokens may merge with what follows it."""
    differing = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
