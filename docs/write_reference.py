"""Writes reference.md from the recipe's dataclasses and their `#:` comments: `make docs`."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from ncp.launch.config import Recipe
from ncp.launch.recipe import BUNDLED, bundled_names
from ncp.launch.schema import types_of, without_none

PAGE = Path(__file__).with_name("reference.md")
HEAD = """# Recipe reference

Every bundled recipe and every key. [Training](training.md#recipes) says how to write a recipe.
`make docs` writes this page from the code, so edit the comments there.
"""


def _comment(section: type, name: str) -> str:
    for owner in section.__mro__[:-1]:
        if found := re.search(rf"((?: +#: .*\n)+) +{name}:", inspect.getsource(owner)):
            return " ".join(re.findall(r"#: (.*)", found[1]))
    raise SystemExit(f"{section.__name__}.{name} has no #: comment")


def _rows(section: Any, prefix: str) -> Iterator[str]:
    kinds, defaults = get_type_hints(section), section()
    for name in (each.name for each in fields(section)):
        kind, default = without_none(kinds[name]), getattr(defaults, name)
        shown = "" if is_dataclass(default) else f"`{json.dumps(default)}`"
        yield f"| `{prefix}.{name}` | {shown} | {_comment(section, name).replace('|', '&#124;')} |"
        if is_dataclass(kind):
            yield from _rows(kind, f"{prefix}.{name}")
        elif get_origin(kind) is dict and is_dataclass(get_args(kind)[1]):
            yield from _rows(get_args(kind)[1], f"{prefix}.{name}.NAME")


def _summary(recipe: str) -> str:
    """The first sentence of the comment that the file starts with."""
    comment = " ".join(re.findall(r"^# ?(.*)", (BUNDLED / f"{recipe}.yaml").read_text(encoding="utf-8"), re.M))
    return re.split(r"(?<=\.) ", comment)[0]


def reference() -> str:
    lines = [HEAD, "## Bundled recipes", "", "| recipe | what it is |", "|---|---|"]
    lines += [f"| [`{name}`](../configs/{name}.yaml) | {_summary(name)} |" for name in bundled_names()]
    for name, section in types_of(Recipe).items():
        lines += ["", f"## {name}", "", "| key | default | meaning |", "|---|---|---|", *_rows(section, name)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
