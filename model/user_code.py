"""Runs the Python files that a recipe names, each once, and knows them by their content.

A model can be built only from code that has been run here. So opening a checkpoint runs none unless `trust` is called.
"""

import codecs
import hashlib
import json
import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import InputError
from ..settings import require, suggestion
from .config import ModelConfig, PartConfig

#: A stored copy of a file is named by its digest.
STORED_FILES = "part-*.py"
MOST_BYTES = 1 << 22
_loaded: dict[str | None, tuple[bytes, ModuleType]] = {}
_files: set[tuple[str, str | None]] = set()


def stored_name(part: PartConfig) -> str:
    return STORED_FILES.replace("*", str(part.digest))


def code_files(config: ModelConfig) -> dict[str, bytes]:
    """Copies to keep with a model: the code that is running, whatever has become of its files."""
    return {stored_name(part): _source_and_module(part)[0] for part in config.parts.values()}


def class_of(part: PartConfig) -> Any:
    module = _source_and_module(part)[1]
    classes = {name: each for name, each in vars(module).items() if isinstance(each, type) and hasattr(each, "Options")}
    require(
        part.class_name in classes,
        f"{part.file} has no part {part.class_name}{suggestion(part.class_name, classes)}",
    )
    return classes[part.class_name]


def load_parts(config: ModelConfig) -> None:
    """Runs the files, and completes each part with its file's digest and its options' defaults."""
    for name, part in config.parts.items():
        is_other_file = (part.file, part.digest) not in _files and Path(part.file).is_file()
        if part.digest not in _loaded or is_other_file:
            part.digest = _run(Path(part.file), part.digest, name)
            _files.add((part.file, part.digest))
        part.options = asdict(part.checked_options(class_of(part).Options, name))
        require(
            _can_be_stored(part, name),
            f"model.parts.{name}.options cannot be stored in a recipe. Give each field of {part.class_name}.Options "
            "one type: bool, int, a finite float, str, or a list or a dict with str keys of those",
        )


def _can_be_stored(part: PartConfig, name: str) -> bool:
    """A recipe's numbers are read as text, and only the option's type turns them back."""
    try:
        as_read = json.loads(json.dumps(part.options, allow_nan=False), parse_int=str, parse_float=str)
        return asdict(replace(part, options=as_read).checked_options(class_of(part).Options, name)) == part.options
    except (TypeError, ValueError, InputError):
        return False


def trust(config: ModelConfig, folder: Path) -> None:
    """Runs the copies that lie in a checkpoint or an export."""
    for name, part in config.parts.items():
        _run(folder / stored_name(part), part.digest, name)


def _source_and_module(part: PartConfig) -> tuple[bytes, ModuleType]:
    require(
        part.digest in _loaded,
        f"this model needs code of its own ({part.class_name}, in {stored_name(part)} beside its weights). "
        "If you trust it, pass --trust-code, or trust_code=True in Python, or set train.trust_code=true in a recipe",
    )
    return _loaded[part.digest]


def _run(path: Path, expected: str | None, name: str) -> str:
    require(path.is_file(), f"model.parts.{name}.file: there is no file {path}")
    require(path.stat().st_size <= MOST_BYTES, f"{path} is over {MOST_BYTES >> 20} MiB, too large for a part's code")
    source = path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    digest = hashlib.sha256(source).hexdigest()[:16]
    require(
        expected in (None, digest),
        f"{path} is not the code of model.parts.{name}.digest={expected}: its digest is {digest}. "
        "Set that key to the new digest, or to null",
    )
    if digest not in _loaded:
        _loaded[digest] = source, _executed(source, path, f"ncp_part_{digest}")
    return digest


@contextmanager
def errors_in(file: str, module: str) -> Iterator[None]:
    """Names the line of the user's file at which an error arose."""
    try:
        yield
    except Exception as error:
        lines = [
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals.get("__name__") == module
        ]
        raise InputError(f"{file}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from None


def _executed(source: bytes, path: Path, name: str) -> ModuleType:
    module, known = ModuleType(name), set(sys.modules)
    module.__file__, sys.modules[name] = str(path), module  # dataclasses and the compiler look it up there
    with errors_in(str(path), name):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    linecache.checkcache(str(path))
    imported = (getattr(sys.modules[each], "__file__", None) for each in set(sys.modules) - known - {name})
    for file in (each for each in imported if each and Path(each).parent == path.parent):
        raise InputError(f"{path} imports {file}, which would be neither recorded nor copied: put both into one file")
    return module
