"""Reads a tokenizer from its files, here, at an address or on the Hub, in any of the ways they declare its parts."""

import json
import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import InputError
from ..config import absolute_path, is_remote
from ..remote.storage import MissingFile, read_all
from ..shards.manifest import TOKENIZER_FILE, read_manifest
from .tokenizer import CONFIG_FILE, GENERATION_FILE, GENERIC_CLASS, Tokenizer, new_backend

if TYPE_CHECKING:
    from tokenizers import Tokenizer as Backend

_SPECIAL_MAP, _MODEL_CONFIG, _TEMPLATE = "special_tokens_map.json", "config.json", "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
#: All that may lie beside tokenizer.json and say something of it.
_SAMPLING = ("do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")
SIDE_FILES = (CONFIG_FILE, _SPECIAL_MAP, GENERATION_FILE, _MODEL_CONFIG, _TEMPLATE)
HUB_FILES = [TOKENIZER_FILE, *SIDE_FILES, _NAMED_TEMPLATES]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES_WITH_IDS = ("bos_token", "pad_token", "eos_token")
#: The library's token ids are unsigned 32-bit integers.
_ID_LIMIT = 1 << 32


def is_hub_name(name: str) -> bool:
    """False for anything that looks like a path, so that a mistyped one is not sent to the Hub."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?", name) or name.lower().endswith(".json"):
        return False
    return not os.path.exists(name) and not os.path.isdir(name.partition("/")[0])


def tokenizer_path(file_or_folder: str) -> str:
    path = absolute_path(file_or_folder).rstrip("/")
    is_folder = not path.endswith(".json") if is_remote(path) else os.path.isdir(path)
    return f"{path}/{TOKENIZER_FILE}" if is_folder else path


def load_tokenizer(name: str) -> Tokenizer:
    """From a tokenizer.json, its folder, or a Hub name with an optional `@revision`."""
    path = tokenizer_path(_download(name) if is_hub_name(name) else name)
    content = read_all(path)
    try:
        backend = new_backend(content.decode("utf-8-sig"), special_as_text=False)
    except Exception as error:
        # The library reports a bad file as a bare Exception. A subclass, such as TypeError, is not the file's fault.
        if type(error) not in (Exception, UnicodeDecodeError):
            raise
        raise InputError(f"{name} is not a tokenizer in the tokenizer.json format: {error}") from None
    return _assemble(name, backend, posixpath.dirname(path))


def fetched(tokenizer: Tokenizer | str) -> Tokenizer:
    """Load a tokenizer that is known by name, for a new model. It has a BOS only if shards beside it have one."""
    if not isinstance(tokenizer, str):
        return tokenizer
    manifest = None if is_hub_name(tokenizer) else read_manifest(posixpath.dirname(tokenizer_path(tokenizer)))
    return load_tokenizer(tokenizer).for_pretraining(manifest.start_ids if manifest else ())


def refuse_other_tokenizer(of_model: Tokenizer | str | None, of_shards: str | None) -> None:
    """Either is None where it is unknown."""
    if of_model is None or of_shards is None or of_model == of_shards:
        return
    own = fetched(of_model)
    if difference := own.difference(load_tokenizer(of_shards)):
        raise InputError(
            f"the model's tokenizer ({own.name}) is not that of the shards ({of_shards}): {difference}. "
            f"Tokenize the text again with --tokenizer {own.name}"
        )


def _download(name: str) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    repository, _, revision = name.partition("@")
    was_quiet = are_progress_bars_disabled()
    try:
        disable_progress_bars()
        return snapshot_download(repository, revision=revision or None, allow_patterns=HUB_FILES)
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"the tokenizer {name} is no file here, and the Hub gave none of that name: {cause}") from None
    finally:
        if not was_quiet:
            enable_progress_bars()


def _side_file(folder: str, name: str) -> Any:
    try:
        text = read_all(f"{folder}/{name}").decode("utf-8-sig")
        return _checked(name, json.loads(text)) if name.endswith(".json") else text
    except MissingFile:
        return {}
    except ValueError as error:
        raise InputError(f"{folder}/{name} is damaged: {error}") from None


def _checked(name: str, content: Any) -> dict[str, Any]:
    """Return a side file's JSON content, or raise ValueError if a value that we use has the wrong type."""
    if not isinstance(content, dict):
        raise ValueError("it must hold keys and values")
    if name in (GENERATION_FILE, _MODEL_CONFIG):
        for key in (f"{role}_id" for role in _ROLES_WITH_IDS):
            if not all(isinstance(each, int) and each < _ID_LIMIT for each in _listed(content.get(key))):
                raise ValueError(f"{key} must be a token id or a list of them, not {content[key]!r}")
    else:
        added = content.get("added_tokens_decoder", {})
        if not isinstance(added, dict) or not all(_is_added_token(index, token) for index, token in added.items()):
            raise ValueError("added_tokens_decoder must map ids to tokens, each with its content and boolean flags")
    return content


def _is_added_token(index: str, token: Any) -> bool:
    if not (index.isdecimal() and int(index) < _ID_LIMIT and isinstance(token, dict)):
        return False
    return isinstance(token.get("content"), str) and all(isinstance(token.get(key, False), bool) for key in _FLAGS)


def _assemble(name: str, backend: "Backend", folder: str) -> Tokenizer:
    config, special_map, generation, model_config, template = (_side_file(folder, each) for each in SIDE_FILES)
    # Release 0.1.0 wrote no more than this, and left in tokenizer.json tokens around a text that it never used.
    is_first_format = config.keys() <= {"tokenizer_class", "eos_token"} and GENERIC_CLASS in config.values()
    config = special_map | config if "added_tokens_decoder" in config else config | special_map  # as transformers
    _add_listed_tokens(backend, config.get("added_tokens_decoder", {}))

    def known(tokens: Any) -> list[str]:
        listed = list(tokens.values()) if isinstance(tokens, dict) and "content" not in tokens else _listed(tokens)
        contents = (each.get("content") if isinstance(each, dict) else each for each in listed)
        return [each for each in contents if isinstance(each, str) and backend.token_to_id(each) is not None]

    def stated_ids(role: str) -> list[int]:
        ids = _listed(generation.get(f"{role}_id", model_config.get(f"{role}_id")))
        return [each for each in ids if each >= 0 and backend.id_to_token(each) is not None]

    roles = {key: found[0] for key in config if key.endswith("_token") and (found := known(config[key]))}
    before, after = _tokens_around_a_text(backend)
    added = backend.get_added_tokens_decoder()
    special = {index for index, token in added.items() if token.special}
    sampling = {key: generation[key] for key in _SAMPLING if key in generation}
    for role in _ROLES_WITH_IDS:
        # A model's config often has its class's default ids, which here may be ordinary tokens.
        if ids := [each for each in stated_ids(role) if each in special or (role == "eos_token" and not special)]:
            if role == "bos_token" and config and role not in roles:
                # Only the model declares this BOS, as Qwen does. lm-eval asks the tokenizer, so that gets none.
                sampling["bos_token_id"] = ids[0]
            else:
                roles.setdefault(role, added[ids[0]].content if ids[0] in added else str(backend.id_to_token(ids[0])))

    serving = {key: config[key] for key in ("chat_template", "padding_side") if config.get(key)}
    template_paths = sorted(Path(folder).glob(_NAMED_TEMPLATES))
    named = {path.stem: _side_file(str(path.parent), path.name) for path in template_paths}
    if template:
        every = [{"name": key, "template": text} for key, text in {"default": template, **named}.items()]
        serving["chat_template"] = every if named else template
    if extra := known(config.get("additional_special_tokens") or config.get("extra_special_tokens")):
        serving["additional_special_tokens"] = extra

    tokenizer = Tokenizer(
        name,
        _definition(backend, [*roles.values(), *extra]),
        roles,
        start_ids=tuple(before),
        special_in_prompts=not config.get("split_special_tokens"),
        serving=serving,
        sampling=sampling,
        is_in_use=bool(generation or model_config),
    )
    if tokenizer.eos_id is None:
        # It is the token that closes every text, or else the only special one that has no other use.
        unused = after[-1:] or list(special - {*before, tokenizer.unknown_id, *map(tokenizer.id_of, roles)})
        tokenizer = with_eos(tokenizer, unused[0]) if len(unused) == 1 else tokenizer
    tokenizer = tokenizer.stopping_at(stated_ids("eos_token"))
    if is_first_format:
        return tokenizer.for_pretraining()
    # Release 0.2.0 left a BOS declared for a model that was trained from scratch without one.
    is_trained_here = config.get("split_special_tokens") and GENERIC_CLASS in config.values()
    return tokenizer.starting_with(before) if is_trained_here else tokenizer


def with_eos(tokenizer: Tokenizer, eos_id: int) -> Tokenizer:
    if eos_id == tokenizer.eos_id:
        return tokenizer
    eos = tokenizer.token(eos_id)
    definition = _definition(new_backend(tokenizer.definition, special_as_text=False), [eos])
    changed = replace(tokenizer, definition=definition, roles=tokenizer.roles | {"eos_token": eos})
    # A BOS that was only another name for the old EOS no longer comes before any text.
    was_eos = tokenizer.eos_id is not None and tokenizer.id_of("bos_token") == tokenizer.eos_id
    return changed.starting_with(changed.start_ids) if was_eos else changed


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _add_listed_tokens(backend: "Backend", listed: dict[str, Any]) -> None:
    from tokenizers import AddedToken

    for index, token in sorted(listed.items(), key=lambda entry: int(entry[0])):
        if backend.id_to_token(int(index)) in (None, token["content"]):
            backend.add_tokens([AddedToken(token["content"], **{key: token[key] for key in _FLAGS if key in token})])


def _tokens_around_a_text(backend: "Backend") -> tuple[list[int], list[int]]:
    backend.no_truncation()
    backend.no_padding()
    encoding = backend.encode("a")
    inner = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return (encoding.ids[: inner[0]], encoding.ids[inner[-1] + 1 :]) if inner else ([], [])


def _definition(backend: "Backend", special: Iterable[str]) -> str:
    """With these tokens special too, and a text's ids a function of the text alone."""
    from tokenizers import AddedToken

    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for content in special:
        token = added.get(content) or AddedToken(content, normalized=False)
        token.special = True
        backend.add_special_tokens([token])
    backend.post_processor = None
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    _keep_from_text(backend)
    return backend.to_str()


def _keep_from_text(backend: "Backend") -> None:
    """Unigram has special tokens and byte tokens among its ordinary pieces. A cut inside each keeps its string text."""
    from tokenizers import Regex, pre_tokenizers

    splitter = backend.pre_tokenizer

    def is_reached(content: str) -> bool:
        index = backend.token_to_id(content)
        words = [word for word, _ in splitter.pre_tokenize_str(content)] if splitter else [content]
        if len(content) < 2 or index is None or not any(content in word for word in words):
            return False
        return backend.model.token_to_id(content) == index and index in (
            each.id for each in backend.model.tokenize(content)
        )

    special = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
    cuts = [f"{re.escape(each[0])}(?={re.escape(each[1:])})" for each in sorted(special) if is_reached(each)]
    cuts += ["<(?=0x[0-9A-F]{2}>)"] * is_reached("<0x41>")
    if cuts:
        cut = pre_tokenizers.Split(Regex("|".join(cuts)), "merged_with_previous")
        backend.pre_tokenizer = pre_tokenizers.Sequence([splitter, cut]) if splitter else cut
