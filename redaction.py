"""Removes passwords and tokens from addresses, and makes control characters harmless.

The secrets of an address are its user name and password, and its query string, where signed URLs keep their tokens.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO, TypeVar, cast

Value = TypeVar("Value")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
#: The last group matches a password with an unescaped "/" or "?", which a port number is not mistaken for.
#: An address that has passed through `Path` has one slash after its scheme.
_CREDENTIALS = re.compile(r"(://?)(?:[^\s/?]*@)?(?:[^\s/?:\[]*:(?!\d+(?:[/?\s]|$)|//)\S*@)?")
#: A bucket has no port, so a colon in its place begins a password, even one that starts with digits.
_BUCKET_CREDENTIALS = re.compile(r"(\b(?:s3a?|gs|gcs)://?)[^\s/?:@]*:(?!//)[^\s@]*@", re.IGNORECASE)
#: What reads as a host without a domain, and a path with "@", may be a password with a "/" and then the real host.
_UNCLEAR = re.compile(r"https?://(?:(?!localhost:)[^/?:@.]*:\d+|[^/?]*:[^/?]*@(?!localhost/)[^/?:@.]*)/[^?]*@[^/?]+/")
#: Outside HTTP, a "?" with no "=" after it is a glob. Punctuation at the end belongs to the surrounding sentence.
_QUERY = re.compile(r"""(https?:/[^\s?]*|://[^\s?]*(?=\?\S*=))\?\S+?(?=[:,.;)\]}'"]*(?:\s|$)|,\w+://)""", re.IGNORECASE)
_ADDRESS = re.compile(r"[\w+.:-]+://")


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, function) for item in value]
    if isinstance(value, tuple):
        return tuple(_map_strings(item, function) for item in value)
    return function(value) if isinstance(value, str) and ":/" in value else value


def _redact_text(text: str) -> str:
    return _QUERY.sub(r"\1", _CREDENTIALS.sub(r"\1", _BUCKET_CREDENTIALS.sub(r"\1", text)))


def _redact_address(text: str) -> str:
    if not _ADDRESS.match(text):
        return text
    # The whole string is one address, so a space in it does not end a password or a query.
    return _redact_text(text.replace(" ", "\0")).replace("\0", " ")


def redact(value: Value) -> Value:
    """Remove the secrets of every address in a text, or in the texts of nested dicts and lists. Keys are kept."""
    return cast(Value, _map_strings(value, _redact_text))


def redact_settings(settings: Value) -> Value:
    """Remove the secrets from each value that is an address. Other text, such as a prompt template, is kept."""
    return cast(Value, _map_strings(settings, _redact_address))


def has_unclear_password(value: Any) -> bool:
    """Return True if a setting holds an address whose password cannot be told from its host and path."""
    return bool(_map_strings(value, lambda text: "" if _UNCLEAR.match(text) else text) != value)


def restore_secrets(sections: dict[str, Any], recipe_file: Path) -> dict[str, Any]:
    """Return a stored recipe's sections with the secrets that the run's recipe.yaml has for the same addresses."""
    if "://" not in repr(sections):
        return sections
    from .errors import InputError  # Both of these modules import this one.
    from .yaml_files import read_yaml

    def restore(value: Any, original: Any) -> Any:
        if isinstance(value, dict) and isinstance(original, dict):
            return {key: restore(item, original.get(key)) for key, item in value.items()}
        if isinstance(value, list) and isinstance(original, list) and len(value) == len(original):
            return list(map(restore, value, original))
        is_same = isinstance(original, str) and redact_settings(original) == redact_settings(value)
        return original if is_same else value

    try:
        return restore(sections, read_yaml(recipe_file))
    except (OSError, InputError):  # The run is gone or is another user's, so use no secrets.
        return sections


def harmless(text: str) -> str:
    """Spell out control characters other than line breaks and tabs, since a terminal would obey escape codes."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def safe_text(text: str) -> str:
    """Return a message as it may be shown or logged: without secrets, and with control characters spelled out."""
    return harmless(redact(text))


def safe_print(*values: object, sep: str = " ", file: TextIO | None = None, flush: bool = False) -> None:
    """Print a message that may hold names, paths or addresses from a recipe or a run folder."""
    print(safe_text(sep.join(map(str, values))), file=file, flush=flush)
