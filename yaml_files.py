"""Reads YAML without guessing the types of its values, and within limits on its size."""

from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from .errors import InputError
from .settings import require

MOST_BYTES = 2**22
MOST_DEPTH = 32
#: The most values that a file may have once its aliases are expanded.
MOST_VALUES = 200_000
_MERGE, _TEXT = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:str"


def _require_at(mark: Any, condition: object, problem: str) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _CheckedLoader(yaml.SafeLoader):
    """Reads keys as text, and refuses repeated keys, deep nesting and aliases that expand without bound."""

    def __init__(self, content: str | bytes) -> None:
        super().__init__(content)
        self._depth = 0
        #: The values, characters and depth of each finished node, with its aliases expanded.
        self._sizes: dict[yaml.Node, tuple[int, int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, too_deep = self.peek_event().start_mark, f"values are nested more than {MOST_DEPTH} deep"
        is_alias = self.check_event(yaml.AliasEvent)
        _require_at(mark, self._depth < MOST_DEPTH, too_deep)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            _require_at(mark, node in self._sizes, "an alias refers to a value that contains it")
            return node
        if isinstance(node, yaml.MappingNode):
            self._check_keys(node)
        values, characters, depth = self._sizes[node] = self._size_of(node)
        _require_at(mark, depth <= MOST_DEPTH, too_deep)
        is_small = values <= MOST_VALUES and characters <= MOST_BYTES
        _require_at(mark, is_small, f"with its aliases expanded, this is over {MOST_VALUES:,} values or 4 MiB")
        return node

    def _size_of(self, node: yaml.Node) -> tuple[int, int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1, len(node.value), 1
        children = node.value if isinstance(node, yaml.SequenceNode) else [n for pair in node.value for n in pair]
        values, characters, depths = zip((1, 0, 0), *(self._sizes[child] for child in children), strict=True)
        return sum(values), sum(characters), max(depths) + 1

    def _check_keys(self, node: yaml.MappingNode) -> None:
        """Check the keys as written, since a key may override one that `<<` merges in."""
        seen = set()
        for key, _ in node.value:
            _require_at(key.start_mark, isinstance(key, yaml.ScalarNode), "a key must be text; put this one in quotes")
            if key.tag != _MERGE:
                _require_at(key.start_mark, key.value not in seen, f"{key.value} is given twice")
                seen.add(key.value)
                key.tag = _TEXT


_CheckedLoader.add_constructor(_MERGE, yaml.SafeLoader.construct_yaml_str)  # As a value, << is text.


class _TextLoader(_CheckedLoader):
    """Leaves scalars as text for a schema to convert, since YAML itself reads 12:00:00 and 007 as numbers."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


@lru_cache(maxsize=32)  # A sweep reads the same files for each of its runs.
def _load(content: str | bytes, typed: bool) -> Any:
    return yaml.load(content, _CheckedLoader if typed else _TextLoader)


def parse_yaml(content: str | bytes, source: str, typed: bool = False) -> Any:
    """Parse YAML. Scalars other than null stay text, unless `typed` asks for YAML's own types."""
    try:
        return deepcopy(_load(content, typed))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # A bad `!!int` is no YAMLError.
        raise InputError(f"{source} is not YAML text: {error}") from None


def read_yaml(path: Path, typed: bool = False) -> dict[str, Any]:
    """Read a file that holds a mapping."""
    require(path.stat().st_size <= MOST_BYTES, f"{path} is over {MOST_BYTES >> 20} MiB, too large for settings")
    content = parse_yaml(path.read_bytes(), str(path), typed) or {}
    require(isinstance(content, dict), f"{path} must hold sections of keys and values")
    return content
