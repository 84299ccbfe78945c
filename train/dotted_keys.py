"""Settings by dotted keys, such as optim.lr, and how two sets of them differ."""

from collections.abc import Mapping
from typing import Any

from ..redaction import redact_settings


def flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested recipe by dotted keys."""
    result: dict[str, Any] = {}
    for key, value in tree.items():
        result |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return result


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flat`."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *path, name = key.split(".")
        holder = tree
        for part in path:
            holder = holder.setdefault(part, {})
        holder[name] = value
    return tree


def is_code_file(key: str) -> bool:
    return key.split(".")[:2] + key.split(".")[3:] == ["model", "parts", "file"]


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each dotted key that differs. Secrets and the paths of code files do not count."""
    pairs = {key: redact_settings((before.get(key), now.get(key))) for key in [*before, *now] if not is_code_file(key)}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def setting_text(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def described(changes: Mapping[str, tuple[Any, Any]]) -> list[str]:
    return [f"{key} was {setting_text(old)}, is {setting_text(new)}" for key, (old, new) in changes.items()]
